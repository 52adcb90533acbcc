"""Image classification and image regression."""
