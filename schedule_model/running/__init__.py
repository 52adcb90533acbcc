"""Everything that imports torch: profiling layers, and running plans through `torch.distributed.pipelining`."""
