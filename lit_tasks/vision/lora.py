"""Add peft's LoRA adapters to a network's backbone."""

import torch
from torch import nn

from lit_tasks.errors import UserError, listed
from lit_tasks.vision.network import ImageNetwork


def add_lora(network: ImageNetwork, rank: int, targets: list[str] | None) -> None:
    """Freeze the backbone and adapt the layers whose names end in one of `targets`, or all that can be adapted."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = _adaptable_layers(network)
    if targets is not None:
        matches = {target: [name for name in layers if f".{name}".endswith(f".{target}")] for target in targets}
        # peft is content as long as one of the names matches.
        if unmatched := [target for target, names in matches.items() if not names] or not targets:
            endings = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise UserError(f"--model.lora_targets {unmatched} matches no layer. Their names end in {listed(endings)}.")
        layers = sorted({name for names in matches.values() for name in names})
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[f"model.{name}" for name in layers])
    inject_adapter_in_model(config, network.backbone)


def _adaptable_layers(network: ImageNetwork) -> list[str]:
    """List the layers that are really called: an adapter is bypassed where a parent reads the weight itself."""
    names = {
        layer: name
        for name, layer in network.backbone.model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        # A subclass may pad or standardise in its own forward, which the adapter would not.
        and type(layer).forward in (nn.Linear.forward, nn.Conv2d.forward)
        and getattr(layer, "groups", 1) == 1
    }
    called: dict[str, None] = {}
    hooks = [layer.register_forward_hook(lambda layer, *_: called.setdefault(names[layer])) for layer in names]
    with torch.no_grad():
        network.eval()(network.blank_images())
    network.train()
    for hook in hooks:
        hook.remove()
    if not called:
        raise UserError(
            f"'{network.backbone.spec['name']}' has no layer that LoRA can adapt. Use another --model.mode."
        )
    return list(called)
