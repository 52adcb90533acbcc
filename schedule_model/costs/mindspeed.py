"""MindSpeed's module profile as a source of costs."""

import re
from pathlib import Path

from schedule_model.atomic import PathLike
from schedule_model.checks import MOST_LAYERS, MOST_SAMPLES_IN_A_BATCH, MOST_TOKENS, MOST_WIDTH, Fields, amount, count
from schedule_model.costs.base import GIB, LayerCost
from schedule_model.costs.measured import Link, Profile
from schedule_model.costs.transformer import layer_names
from schedule_model.errors import UserError

_PARTS = (("embedding",), ("0",), ("final_layernorm", "output_layer", "loss"))


def read_mindspeed(
    path: PathLike,
    layers: int,
    hidden_size: int,
    sequence_length: int,
    micro_batch_size: int | None = None,
    *,
    element_bytes: float = 2,
    activation_shards: int | None = None,
    input_share: float | None = None,
) -> Profile:
    """Read a `..._MODULE.json`. The link is MindSpeed's 25 GiB/s with no latency; `Profile.with_link` changes it.

    Args:
        layers: The transformer layers of the whole model. The file describes one.
        micro_batch_size: The size that was profiled, by default the one in the file's name.
        element_bytes: The size of a number in a transfer.
        activation_shards: Over how many tensor or context ranks a transfer is divided; by default the context ranks.
        input_share: The input gradient's share of the backward. The file lacks it, and split schedules need it.
    """
    stored = Fields.read(path, "MindSpeed profile")
    named = _sizes_in_name(Path(path))
    context = count(f"CP times UP in the name of {path}", named.get("CP", 1) * named.get("UP", 1), 4096)
    if count("sequence_length", sequence_length, MOST_TOKENS) % context:
        raise UserError(
            f"sequence_length is {sequence_length}, which the {context} context ranks of {path} do not divide."
        )
    size = named.get("MBS") if micro_batch_size is None else micro_batch_size
    if size is None:
        raise UserError(f"The name of {path} does not give the micro-batch size (as in _MBS2_). Give micro_batch_size.")
    if size != named.get("MBS", size):
        raise UserError(f"micro_batch_size is {size}, but {path} was profiled at {named['MBS']}.")
    sent = (
        count("micro_batch_size", size, MOST_SAMPLES_IN_A_BATCH)
        * sequence_length
        * count("hidden_size", hidden_size, MOST_WIDTH)
        * amount("element_bytes", element_bytes, most=16, positive=True)
        / count("activation_shards", context if activation_shards is None else activation_shards, 4096)
    )
    share = 0.0 if input_share is None else amount("input_share", input_share, most=1)
    ratio = stored.amount("backward_step_time", positive=True) / stored.amount("forward_step_time", positive=True)

    def cost(modules: tuple[str, ...]) -> LayerCost:
        forward = sum(stored.object(module).amount("time") for module in modules)
        backward = forward * ratio
        return LayerCost(forward, backward, backward * share, backward * (1 - share), output_bytes=sent)

    embedding, layer, head = map(cost, _PARTS)
    return Profile(
        f"MindSpeed's profile {Path(path).name}, {layers} layers",
        layer_names(count("layers", layers, MOST_LAYERS - 2)),
        {size: [embedding, *[layer] * layers, head]},
        Link(0.0, 25 * GIB / 1e9, 25 * GIB / 1e9),
        tensor_parallel=count(f"The tensor size in the name of {path}", named.get("TP", 1), 1024),
        context_parallel=context,
        ulysses_parallel=named.get("UP", 1),
        expert_parallel=count(f"The expert size in the name of {path}", named.get("EP", 1), 4096),
        splits=input_share is not None,
        knows_memory=False,
        has_ends=True,
        buffers_transfers=False,
    )


def _sizes_in_name(path: Path) -> dict[str, int]:
    """The replicas, DP, change no module's time, so a plan may have any number."""
    found = re.findall(r"(?<![A-Z0-9])(PP|TP|CP|UP|MBS|VP|EP)([0-9]+)(?![A-Z0-9])", path.name.upper())
    named = {key: int(value) for key, value in found}
    for key in ("PP", "VP"):
        if named.get(key, 1) != 1:
            raise UserError(
                f"The name of {path} has {key}{named[key]}, so its step times are those of one part of a pipeline. "
                "Give the profile of the model cut down to one stage (PP1 and VPNone), and set ranks."
            )
    return named
