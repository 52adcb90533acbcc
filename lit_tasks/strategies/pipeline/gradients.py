"""One rank's gradients: kept from Lightning's zeroing, averaged over replicas, and clipped by the global norm."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lit_tasks.strategies.pipeline.mesh import Mesh


class Gradients:
    def __init__(self, weights: Sequence[nn.Parameter], mesh: Mesh) -> None:
        self._weights, self._mesh = weights, mesh
        self._set_aside: dict[nn.Parameter, Tensor] = {}
        self.share = 1.0

    @contextmanager
    def scaled(self, factor: float) -> Iterator[None]:
        """Scale what is added meanwhile. Scaling the loss instead would miss one that a layer attaches by itself."""
        self._multiply(1 / factor)
        yield
        self._multiply(factor)

    def _multiply(self, factor: float) -> None:
        for weight in self._weights:
            if weight.grad is not None and factor != 1:
                weight.grad.mul_(factor)

    @contextmanager
    def weighted(self) -> Iterator[None]:
        """Count each gradient by the `share` of the moment. That costs a pass, so only a short batch has it."""
        with ExitStack() as hooks:
            for weight in self._weights:
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(lambda gradient: gradient * self.share))
            yield

    def clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def set_aside(self) -> None:
        """Lightning zeroes gradients after `training_step`, by when a pipeline has already made them."""
        self._set_aside = {weight: weight.grad for weight in self._weights if weight.grad is not None}
        self.clear()

    def put_back(self) -> None:
        while self._set_aside:
            weight, gradient = self._set_aside.popitem()
            weight.grad = gradient

    def average_over_replicas(self) -> None:
        mesh, weights = self._mesh, [weight for weight in self._weights if weight.requires_grad]
        if mesh.layout.data_parallel == 1 or not weights:
            return
        # A weight may have served some replicas only. As in DDP, only a rank that skipped one waits for the answer.
        skipped = [place for place, weight in enumerate(weights) if weight.grad is None]
        users = torch.ones(len(weights), device=mesh.device)
        if skipped:
            users[skipped] = 0
        dist.all_reduce(users, group=mesh.data_parallel_group)
        for place in skipped:
            if users[place]:
                weights[place].grad = torch.zeros_like(weights[place])
        gradients = [weight.grad.div_(mesh.layout.data_parallel) for weight in weights if weight.grad is not None]
        works = [dist.all_reduce(gradient, group=mesh.data_parallel_group, async_op=True) for gradient in gradients]
        for work in filter(None, works):
            work.wait()

    def clip_by_norm(self, optimizer: torch.optim.Optimizer, most: float) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        squared = torch.zeros((), device=self._mesh.device)
        if weights:
            squared += nn.utils.get_total_norm([weight.grad for weight in weights]).float().square()
        dist.all_reduce(squared, group=self._mesh.pipeline)
        nn.utils.clip_grads_with_norm_(weights, most, squared.sqrt())
