"""Check a plain DataLoader before training, as our data modules check their own files."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lit_tasks.console import progress, say
from lit_tasks.distributed import gather
from lit_tasks.errors import UserError
from lit_tasks.training.base import spare_training_loader
from lit_tasks.vision.batches import Batch, unpack

_MOST_BATCHES_OF_A_STREAM = 1000


def required(targets: Any) -> Tensor:
    if not isinstance(targets, Tensor):
        raise UserError("A batch must hold a tensor of targets, second in a tuple or under 'target' in a dictionary.")
    return targets


def first_batches(loader: Any, count: int) -> Iterator[Batch]:
    """Read ahead of training, leaving its random numbers as they would have been."""
    if isinstance(loader, Iterator):
        raise UserError("The training batches are read once for their labels, so give a DataLoader, not an iterator.")
    with torch.random.fork_rng([]):
        yield from itertools.islice(loader, count)


def training_targets(trainer: Any, size: int, checked: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the targets of an epoch, from every rank."""
    count = int(trainer.num_training_batches if trainer.num_training_batches < math.inf else _MOST_BATCHES_OF_A_STREAM)
    found: list[Tensor] = []
    for batch in progress(first_batches(spare_training_loader(trainer), count), "Checking labels", count, "batch"):
        images, targets, _ = unpack(batch)
        if not found:
            _warn_of_images(images, size)
        found.append(checked(required(targets).to("cpu", copy=True)))
    return torch.cat(gather(torch.cat(found)))


def _warn_of_images(images: Tensor, size: int) -> None:
    if images.is_floating_point() and not (images.min() >= -0.1 and images.max() <= 1.1):
        say(
            f"Warning: the images run from {images.min():.3g} to {images.max():.3g}. The network normalises them "
            "itself, so give uint8, or floats from 0 to 1."
        )
    if images.shape[2:] != (size, size):
        say(
            f"Warning: the images are {images.shape[3]} by {images.shape[2]} pixels, and `predict` and the exports "
            f"will use {size}. Resize them, or set `image_size`."
        )


def require_pixels(images: Any, is_training: bool) -> None:
    """Refuse what `forward` would otherwise fail on, or silently misread."""
    if not isinstance(images, Tensor):
        raise UserError(
            f"Calling the task takes a tensor [batch, 3, height, width], and got {type(images).__name__}. "
            "For photos, call task.predict."
        )
    can_look = images.is_floating_point() and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    # Looking waits for a device. Images that a loader has normalised stay under the limit, and are warned of there.
    if (
        can_look
        and images.numel()
        and (images.is_cpu or not is_training)
        and (peak := float(images.detach().max())) > 4
    ):
        raise UserError(f"Float images run from 0 to 1, and these reach {peak:.3g}. Divide by 255, or give uint8.")
