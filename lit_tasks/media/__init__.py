"""Decoding, shared by training and inference. Nothing here imports Lightning."""
