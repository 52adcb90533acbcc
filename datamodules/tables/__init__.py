"""Read label tables as people really save them."""
