"""Training through `torch.distributed.pipelining`."""
