"""The command line. Nothing else in `lit_tasks` imports it."""
