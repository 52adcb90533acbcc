"""Preparing, checking and batching the clips of one voice."""
