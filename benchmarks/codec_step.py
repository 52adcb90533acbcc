"""Time a full-size codec's training step in a Trainer, beside AcademiCodec's procedure, taking turns.

python -m benchmarks.codec_step [--device cuda --batch_size 16]
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import lightning
import torch
import yaml
from torch.utils.data import DataLoader

from benchmarks.codec_baseline import Baseline
from lit_tasks import Codec, recipes

# The first steps allocate memory and choose kernels.
_UNTIMED = 1


class Turns(lightning.Callback):
    """Times each of our steps, and then the baseline's on the same batch."""

    def __init__(self, adversarial: bool, baseline: Callable[[Codec], Any] = Baseline) -> None:
        self._adversarial, self._make_baseline = adversarial, baseline
        self.ours: list[float] = []
        self.theirs: list[float] = []
        self.loss_error = math.nan

    def on_train_batch_start(self, trainer: lightning.Trainer, codec: Any, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0:
            self._baseline = self._make_baseline(codec)
            codec.objective.register_forward_hook(lambda _, inputs, losses: setattr(self, "_figures", losses.figures))
        self._began = _now(codec.device)

    def on_train_batch_end(self, trainer: Any, codec: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        between = _now(codec.device)
        losses = self._baseline.step(batch, self._adversarial)
        if batch_idx == 0:
            figures = vars(self)["_figures"]
            self.loss_error = max(abs(figure.item() / losses[name] - 1) for name, figure in figures.items())
        if batch_idx >= _UNTIMED:
            self.ours.append(between - self._began)
            self.theirs.append(_now(codec.device) - between)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def compare(turns: Turns, adversarial: bool, device: str, batch_size: int, steps: int) -> str:
    lightning.seed_everything(0, verbose=False)
    options = yaml.safe_load(recipes.text("soundstream-24k-240d"))["model"]["init_args"]
    # With one bandwidth, both sides run the same 15 codebooks at every step.
    codec = Codec(**options | {"bandwidths": [15], "discriminator_start": 1 if adversarial else 500})
    codec.generator.set_unit_gains()  # or the latents barely vary, and rounding decides the codes
    audio = torch.randn((steps + _UNTIMED) * batch_size, 1, 24000) / 10
    quiet: dict[str, Any] = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=[turns], **quiet)
    trainer.fit(codec, DataLoader(audio, batch_size))  # type: ignore[arg-type]
    ratios = [theirs / ours for ours, theirs in zip(turns.ours, turns.theirs, strict=True)]
    return (
        f"ours {statistics.median(turns.ours):.3f} s, baseline {statistics.median(turns.theirs):.3f} s, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"the losses differ by at most {turns.loss_error:.1e} of their size"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    given = vars(parser.parse_args())
    cases = {"after warm-up": True, "in warm-up": False}
    lines = [f"{name}: {compare(Turns(adversarial), adversarial, **given)}" for name, adversarial in cases.items()]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
