"""Find the parts of any backbone that can be sharded one by one."""

from collections.abc import Iterator

import torch
from torch import nn

from lit_tasks.vision.network import ImageNetwork

# A part is whole on every device while it runs, and a tiny one is not worth a collective.
_LARGEST_SHARE, _SMALLEST_SHARE = 1 / 8, 1 / 2000


def blocks_of(network: ImageNetwork) -> list[nn.Module]:
    """List only modules that are really called: where a parent reads a weight itself, nothing would gather it."""
    model, training = network.backbone.model, network.training
    called: set[nn.Module] = set()
    hooks = [module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in model.modules()]
    with torch.no_grad():
        network.eval()(network.blank_images())
    network.train(training)
    for hook in hooks:
        hook.remove()
    total = _size(model)

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            layer = hasattr(child, "base_layer") or not any(child.children())
            if child not in called or (_size(child) > _LARGEST_SHARE * total and not layer):
                yield from within(child)
            elif _size(child) >= _SMALLEST_SHARE * total:
                yield child

    return list(dict.fromkeys(within(model)))


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
