"""Lightning strategies that spread one model over several devices."""
