"""An image task as a chain of layers, for `lightning schedule`."""

import torch
from torch import Tensor
from torch.nn import functional

from lit_tasks.vision.network import ImageNetwork
from schedule_model import LayeredModel, split_layers


def layered(network: ImageNetwork, trains_backbone: bool, classifies: bool, micro_batch_size: int) -> LayeredModel:
    network.train().backbone.train(trains_backbone)
    images = torch.rand_like(network.blank_images(micro_batch_size))
    target = torch.rand(micro_batch_size, network.head.out_features).softmax(1)
    return LayeredModel(split_layers(network, images), images, target, _cross_entropy if classifies else _squared_error)


def _cross_entropy(outputs: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(outputs.float(), target.float())


def _squared_error(outputs: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(outputs.float(), target.float())
