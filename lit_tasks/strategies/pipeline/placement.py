"""Which rank holds which weights, and how they come together again.

A tensor of another rank is emptied rather than removed. So every rank has the module's names and the optimizer's
groups as one process has them, and a checkpoint is made whole by filling in the empty tensors.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_tasks.errors import UserError, listed
from lit_tasks.strategies.pipeline.mesh import Mesh
from lit_tasks.training.ema import EMAWeights

Weights = dict[str, Tensor]


class Placement:
    """
    Attributes:
        modules: The rank of each module with weights or buffers that belongs to one rank's layers.
        owners: The rank of each of their tensors, by its name in the LightningModule.
        loose: The parameters that one rank trains and all keep, since code between the layers reads them, as a ViT's
            does its class token.
        trained_here: The parameters of this rank's layers.
    """

    def __init__(self, module: nn.Module, layers: Sequence[tuple[int, nn.Module]], mesh: Mesh) -> None:
        """`layers` has each layer with its rank."""
        self._module, self._mesh = module, mesh
        ranks: defaultdict[Any, set[int]] = defaultdict(set)
        for rank, layer in layers:
            for part in (*layer.modules(), *layer.parameters(), *layer.buffers()):
                ranks[part].add(rank)
        names = {weight: name for name, weight in module.named_parameters()}
        weights = [part for part in ranks if isinstance(part, nn.Parameter)]
        if any(weight not in names for weight in weights):
            raise UserError(f"{type(module).__name__}.layered must list the module's own layers, not new ones.")
        if tied := [names[weight] for weight in weights if len(ranks[weight]) > 1]:
            raise UserError(
                f"{listed(tied, 4)} is tied across layers that the plan puts on different ranks. Untie it, or plan "
                "with a V-shaped schedule (zb-v), which keeps the first and last layers on one rank."
            )
        self.modules = {
            part: min(ranks[part])
            for part in module.modules()
            if part in ranks
            and not isinstance(part, nn.ParameterList | nn.ParameterDict)
            and len(set().union(*(ranks[tensor] for tensor in (*part.parameters(), *part.buffers())))) == 1
        }
        held = {tensor: rank for part, rank in self.modules.items() for tensor in (*part.parameters(), *part.buffers())}
        self.owners = {name: held[tensor] for name, tensor in self._tensors().items() if tensor in held}
        self.loose = {weight: min(ranks[weight]) for weight in weights if weight not in held}
        self.trained_here = [weight for weight in weights if mesh.rank in ranks[weight]]
        self._trained_elsewhere = set(weights) - set(self.trained_here)

    def _tensors(self) -> Weights:
        module = self._module
        return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])

    def _copies(self) -> list[Weights]:
        """A task may keep averaged and best weights under the same names."""
        return ema.copies() if isinstance(ema := getattr(self._module, "ema", None), EMAWeights) else []

    def _is_foreign(self, name: str) -> bool:
        return self.owners.get(name, self._mesh.rank) != self._mesh.rank

    def place_own(self) -> None:
        for name, tensor in self._tensors().items():
            if not self._is_foreign(name):
                tensor.data = tensor.data.to(self._mesh.device)

    def release_others(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Free the other ranks' weights, and make the ranks start from the same ones, however they were seeded."""
        mesh = self._mesh
        for name, tensor in self._tensors().items():
            if self._is_foreign(name):
                _resize(tensor, _emptied(tensor, mesh.device))
            elif name not in self.owners:
                mesh.copy_from(0, tensor)
        mesh.copy_from_first_replica(self._tensors().values())
        for weights in self._copies():
            weights.update({name: _emptied(weights[name], mesh.device) for name in weights if self._is_foreign(name)})
        for optimizer in optimizers:
            for weight in self._trained_elsewhere:
                optimizer.state.pop(weight, None)

    def align_after_step(self) -> None:
        for weight, rank in self.loose.items():
            if weight.requires_grad:
                self._mesh.copy_from(rank, weight)
        # As under DDP, the first replica's statistics are the ones that count.
        self._mesh.copy_from_first_replica(self._module.buffers())

    def regain_others(self) -> None:
        """Make the module whole again on every rank, in host memory."""
        tensors = self._tensors()
        for name, tensor in self._from_owners(tensors).items():
            _resize(tensors[name], tensor)
        for weights in self._copies():
            weights.update(self._from_owners(weights))

    def _from_owners(self, weights: Weights) -> Weights:
        own = {name: tensor for name, tensor in weights.items() if self.owners.get(name) == self._mesh.rank}
        shares = [self._mesh.share(rank, own, "cpu") for rank in range(self._mesh.layout.ranks)]
        return {name: tensor for share in shares for name, tensor in share.items() if name not in own}

    def completed(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Return, on the first rank, a state dict or a checkpoint with all of its emptied tensors filled in."""
        mesh = self._mesh
        if mesh.replica:
            return tree
        found = dict(self._weights_in(tree))
        missing = mesh.share(0, {" ".join(map(str, path)) for path, tensor in found.items() if not tensor.numel()})
        own = {
            path: tensor
            for path, tensor in found.items()
            if not self._is_foreign(path[-1]) and " ".join(map(str, path)) in missing
        }
        return _with(tree, self._on_first_rank(own))

    def _weights_in(self, tree: Mapping[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Tensor]]:
        for key, value in tree.items():
            if isinstance(value, Mapping):
                yield from self._weights_in(value, (*path, key))
            elif isinstance(value, Tensor) and key in self.owners:
                yield (*path, key), value

    def _on_first_rank(self, own: dict[Any, Any]) -> dict[Any, Any]:
        """Return the other ranks' entries there, and nothing elsewhere."""
        mesh, merged = self._mesh, dict[Any, Any]()
        for rank in range(1, mesh.layout.ranks):
            merged |= mesh.share(rank, own, "meta" if mesh.rank else "cpu")
        return {} if mesh.rank else merged

    def whole_optimizer_state(self, own: dict[str, Any]) -> dict[str, Any]:
        if self._mesh.replica:
            return own
        return own | {"state": dict(sorted((own["state"] | self._on_first_rank(own["state"])).items()))}

    def own_optimizer_state(self, optimizer: torch.optim.Optimizer, whole: dict[str, Any]) -> dict[str, Any]:
        numbers, weights = (
            [entry for group in groups for entry in group["params"]]
            for groups in (whole["param_groups"], optimizer.param_groups)
        )
        # If the two differ in length, the optimizer says so when it loads.
        others = {number for number, weight in zip(numbers, weights, strict=False) if weight in self._trained_elsewhere}
        return whole | {"state": {number: state for number, state in whole["state"].items() if number not in others}}


def _emptied(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.empty((0,) * max(tensor.ndim, 1), dtype=tensor.dtype, device=device)


def _resize(tensor: Tensor, data: Tensor) -> None:
    tensor.grad = None
    # While any old graph lives, autograd expects gradients of the old shape. A change of dtype makes it forget.
    tensor.data = torch.empty(0, dtype=torch.float16 if data.dtype == torch.float32 else torch.float32)
    tensor.data = data


def _with(tree: dict[Any, Any], values: dict[tuple[Any, ...], Any]) -> dict[Any, Any]:
    """Return a copy with new values at some paths. A checkpoint may hold dictionaries that are still in use."""
    changed, deeper = copy.copy(tree), defaultdict[Any, dict[tuple[Any, ...], Any]](dict)
    for (key, *rest), value in values.items():
        if rest:
            deeper[key][tuple(rest)] = value
        else:
            changed[key] = value
    changed.update({key: _with(tree[key], inner) for key, inner in deeper.items()})
    return changed
