"""Finding, checking, splitting and loading photos, for the two image data modules."""
