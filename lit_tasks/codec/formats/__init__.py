"""Other programs' codec files. Each format's module reads and writes it."""
