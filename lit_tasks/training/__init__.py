"""The callbacks that every task gives its Trainer. They are here since `lit_tasks` cannot import `callbacks`."""
