"""Finding, checking and reading recordings."""
