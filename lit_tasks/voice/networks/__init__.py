"""The networks, in plain torch. Attribute names are the keys of the published weight files."""
