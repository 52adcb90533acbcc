"""Write a file whole or not at all. The code is schedule_model's, which cannot import this package."""

from schedule_model.atomic import PathLike, remove_unfinished, replacing, write_bytes, write_text

__all__ = ["PathLike", "remove_unfinished", "replacing", "write_bytes", "write_text"]
