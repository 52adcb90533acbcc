"""The voice's cases: v3 at full size, on batches of two clips. Any weights and any sound take equally long."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Case, Clock

_PEER = "GPT-SoVITS's procedure, rewritten"
# The seconds of each clip.
_EQUAL, _MIXED = (5.0, 5.0), (5.7, 1.9)
# The shares of the steps that take the flow branch and the shortcut branch. The turns alternate between the two.
_BRANCHES = (0.7, 0.3)


def cases() -> Iterator[Case]:
    def case(name: str, target: float | None, batches: Any, precision: str | None = None, **options: Any) -> Case:
        ours, theirs = partial(_our_steps, batches, precision), partial(_baseline_steps, batches)
        return Case(name, _PEER, ours, theirs, target, _write_base, weights=_BRANCHES, **options)

    yield case("voice-step-equal", 1.5, [_EQUAL], rounds=3, counts_flops=True)
    yield case("voice-step-mixed", 2.1, [_MIXED], rounds=3, counts_flops=True)
    yield case("voice-memory", 2.0, [_EQUAL, _MIXED], rounds=2, warm_up=0, by_memory=True)
    yield case("voice-step-bf16", None, [_EQUAL], "bf16-mixed", rounds=3, on_request=True)


def _write_base(folder: Path) -> None:
    """Write it in half precision, as the published one is, with values that keep the activations near unit size."""
    import torch

    from lit_tasks.voice.networks.synthesizer import Synthesizer
    from lit_tasks.voice.versions import SIZES, VERSIONS

    with torch.device("meta"):
        shapes = Synthesizer(VERSIONS["v3"], SIZES["full"]).state_dict()
    torch.manual_seed(0)
    weights = {}
    for key, tensor in shapes.items():
        spread = 1 / math.sqrt(tensor[0].numel()) if tensor.ndim > 1 else 0.1
        is_gain = key.endswith(("weight_g", "gamma", "norm.weight"))
        weights[key] = (torch.ones(tensor.shape) if is_gain else torch.randn(tensor.shape) * spread).half()
    torch.save({"weight": weights}, folder / "s2Gv3.pth")


def _batch(lengths: Sequence[float]) -> Any:
    import torch

    from lit_tasks.voice.batches import Clip, analyse, collate
    from lit_tasks.voice.versions import STORED_RATE, VERSIONS

    clips, version = [], VERSIONS["v3"]
    for seconds in lengths:
        pcm = (3000 * torch.randn(int(seconds * STORED_RATE))).short().numpy()
        parts = analyse(pcm, torch.randn(768, int(seconds * 50) - 1), version)
        clips.append(Clip(**parts, text=torch.randint(100, (int(12 * seconds),))))
    return collate(clips, version)


def _batches(lengths: Sequence[Sequence[float]], clock: Clock) -> list[Any]:
    made = [_batch(each) for each in lengths]
    return [made[turn // len(_BRANCHES) % len(made)] for turn in range(clock.turns)]


def _our_steps(lengths: Sequence[Sequence[float]], precision: str | None, clock: Clock) -> None:
    import lightning

    from benchmarks.training import fit_in_turns
    from lit_tasks import VoiceLoRA
    from lit_tasks.device import cuda_precision
    from lit_tasks.voice import flow

    class Branches(lightning.Callback):
        def on_train_batch_start(self, trainer: Any, task: Any, batch: Any, batch_idx: int) -> None:
            flow.SHORTCUT_SHARE = batch_idx % 2

    task = VoiceLoRA("v3", clock.folder / "s2Gv3.pth", val_samples=0)
    task.build()
    precision = precision or (cuda_precision(task) if clock.device == "cuda" else None)
    fit_in_turns(task, _batches(lengths, clock), clock, [Branches()], precision=precision)


def _baseline_steps(lengths: Sequence[Sequence[float]], clock: Clock) -> None:
    from benchmarks.voice_baseline import Baseline
    from lit_tasks.voice.batches import Batch
    from lit_tasks.voice.flow import random_draws
    from lit_tasks.voice.versions import SIZES, VERSIONS

    baseline = Baseline(clock.folder / "s2Gv3.pth", VERSIONS["v3"], SIZES["full"], clock.device)
    batches = _batches(lengths, clock)
    for turn in clock:
        *tensors, frames = batches[turn]
        batch = Batch._make([*(each.to(clock.device) for each in tensors), frames])
        baseline.step(batch, random_draws(batch.mel, shortcut=bool(turn % 2)))
