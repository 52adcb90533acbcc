"""A cost model of pipeline-parallel training."""
