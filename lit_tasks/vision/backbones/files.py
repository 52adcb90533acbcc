"""Load a backbone's weights from the user's file or from a hub repository."""

import re
from typing import Any

from lit_tasks.checkpoint import ENTRY
from lit_tasks.errors import UserError, listed
from lit_tasks.vision.backbones.base import Backbone, Weights
from lit_tasks.weights import bare_weights, for_module, read_tensors, weights_file

_AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")


def load_weights(backbone: Backbone, source: str) -> None:
    """Fill every tensor of the backbone, or say which ones the file lacks. Its classifier is ignored."""
    content = read_tensors(weights_file(source))
    if ENTRY in content:
        raise UserError(f"{source} is a lit-tasks checkpoint: give it as --model.init_from.")
    # Published DenseNet files still have the old names, such as norm.1.weight.
    given = {re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", k): v for k, v in bare_weights(content).items()}
    given = backbone.current_names(given)
    own = backbone.model.state_dict()
    if backbone.spec["library"] == "timm" and "pos_embed" in own and "pos_embed" in given:
        given = _resampled_positions(backbone, given)
    fitting = {key: value for key, value in given.items() if key in own and own[key].shape == value.shape}
    lacking = [k for k in own if k not in fitting and not k.startswith(_AUXILIARY) and "num_batches_tracked" not in k]
    # A ResNet-34 file holds every tensor of a ResNet-18.
    ignored = (*_AUXILIARY, *backbone.head_names, "classifier.", "pooler.", "mask_token")
    surplus = [key for key in given if key not in own and not key.startswith(ignored)]
    if lacking or surplus:
        fault = f"lacks {listed(lacking, 3)} in the right shape" if lacking else f"also holds {listed(surplus, 3)}"
        raise UserError(
            f"--model.backbone_weights {source} does not fit '{backbone.spec['name']}': it {fault}. "
            "Set --model.backbone to the architecture that it was saved from, or --model.backbone_weights to null."
        )
    backbone.model.load_state_dict(for_module(backbone.model, fitting), strict=False)


def _resampled_positions(backbone: Backbone, given: Weights) -> Weights:
    from timm.layers import resample_abs_pos_embed

    model: Any = backbone.model
    if given["pos_embed"].shape == model.pos_embed.shape or not hasattr(model, "no_embed_class"):
        return given
    prefix = 0 if model.no_embed_class else model.num_prefix_tokens
    grid = list(model.patch_embed.grid_size)
    return given | {"pos_embed": resample_abs_pos_embed(given["pos_embed"], grid, num_prefix_tokens=prefix)}
