"""The codec's networks, in plain torch."""
