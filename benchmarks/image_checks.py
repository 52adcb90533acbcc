"""Time the checks of a `classify` run on sets of three sizes, beside one pass of its backbone over as many photos.

python -m benchmarks.image_checks
"""

import base64
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional

import lit_tasks
from datamodules.vision import look_alikes
from datamodules.vision.sample import Sample
from lit_tasks.vision import thumbnails
from lit_tasks.vision.backbones.from_transformers import TransformersBackbone
from lit_tasks.vision.novelty import first_reference
from lit_tasks.vision.suspects import find_suspects
from lit_tasks.vision.uncertainty import error_bars

_CLASSES, _BATCH = 12, 16


def _task() -> Any:
    """DINOv2-small's shape, with random weights."""
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=224)
    spec = {"library": "transformers", "name": "dinov2-small", "size": 224, "mean": [0.5] * 3, "std": [0.5] * 3}
    task = lit_tasks.ImageClassifier()
    described = {"names": [str(number) for number in range(_CLASSES)], "multi_label": False}
    task.assemble(TransformersBackbone(transformers.Dinov2Model(config), spec), described, ["histogram"])
    return task.eval()


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _compare(samples: list[Sample]) -> None:
    look_alikes.cluster(samples, look_alikes.near_copy_pairs(samples), by_class=True)


def _judge(task: Any, features: torch.Tensor, classes: torch.Tensor) -> None:
    targets, index, cut = functional.one_hot(classes).float(), torch.arange(len(classes)), len(classes) * 4 // 5
    task.calibration = first_reference(features[:cut], targets[:cut], False)
    task.novelty(features[cut:])
    error_bars(task._ratios(features[cut:, :_CLASSES], classes[cut:]), index[cut:] // 5)
    find_suspects(task, [(features[rows], targets[rows], index[rows]) for rows in (slice(cut), slice(cut, None))])


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    task = _task()
    batch = partial(task, torch.rand(_BATCH, 3, 224, 224))
    a_photo = min(_seconds(batch) for _ in range(4)) / _BATCH
    width = sum(width for width, _ in task.network.embedding_blocks)
    print(f"{'photos':>8} {'thumbnails, s':>14} {'features, s':>12} {'of the backbone':>16}")
    for count in (1_000, 10_000, 100_000):
        classes = torch.arange(count) % _CLASSES
        features = torch.randn(count, width) + torch.randn(_CLASSES, width)[classes] / 8
        pixels = torch.randint(256, (count, 3 * thumbnails.SIDE**2), dtype=torch.uint8).numpy()
        samples = [
            Sample("", "", (str(n % _CLASSES),), digest=str(n), look=str(n), thumbnail=base64.b64encode(row).decode())
            for n, row in enumerate(pixels)
        ]
        first, second = _seconds(partial(_compare, samples)), _seconds(partial(_judge, task, features, classes))
        print(f"{count:8,} {first:14.1f} {second:12.1f} {(first + second) / (count * a_photo):16.1%}", flush=True)


if __name__ == "__main__":
    main()
