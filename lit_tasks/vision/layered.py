"""An image task as a chain of layers, for `lightning schedule`."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from lit_tasks.errors import UserError
from lit_tasks.vision import backbones
from schedule_model import LayeredModel, split_layers

if TYPE_CHECKING:
    from lit_tasks.vision.task import ImageTask

# The data would settle this, and a head costs next to nothing either way.
_OUTPUTS = 10


def layered(task: "ImageTask", micro_batch_size: int, length: int | None) -> LayeredModel:
    if length is not None:
        raise UserError("--sequence_length does not apply to images. Their side is --model.image_size.")
    if task.blueprint is None:
        names = task.hparams.get(task.names_option) or [str(number) for number in range(_OUTPUTS)]
        task.assemble(_backbone(task), {"names": names, "multi_label": False})
    network = task.network.train()
    network.backbone.train(task.fact("mode") == "finetune")
    images = torch.rand_like(network.blank_images(micro_batch_size))
    target = torch.rand(micro_batch_size, len(task.names)).softmax(1)
    loss = _cross_entropy if task.names_option == "classes" else _squared_error
    return LayeredModel(split_layers(network, images), images, target, loss)


def _backbone(task: "ImageTask") -> backbones.Backbone:
    options = task.options
    if options.init_from is None:
        return backbones.create(options.backbone, False, None, options.image_size)  # any weights take as long
    from lit_tasks.vision.importing import open_any

    return open_any(Path(options.init_from)).network.merged().backbone.requires_grad_(True)


def _cross_entropy(outputs: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(outputs.float(), target.float())


def _squared_error(outputs: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(outputs.float(), target.float())
