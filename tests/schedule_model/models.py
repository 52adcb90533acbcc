"""Models for other processes to build, as a user's file would hold them."""

import torch
import torch.distributed as dist
from torch import nn

from schedule_model import LayeredModel


def perceptron(micro_batch_size, width=16):
    layers = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(5)]
    inputs, target = torch.randn(2, micro_batch_size, width)
    return LayeredModel(layers, inputs, target, nn.functional.mse_loss)


def wide(micro_batch_size):
    return perceptron(micro_batch_size, 2048)


class Transposing(nn.Module):
    """Its input's gradient is not contiguous."""

    def forward(self, value):
        return (torch.eye(value.shape[1]) @ value.T.contiguous()).T


def fine_tuned(micro_batch_size):
    model = perceptron(micro_batch_size)
    layers = list(model.layers.values())
    layers[0].requires_grad_(False)
    layers[1:] = [nn.Sequential(Transposing(), layer) for layer in layers[1:]]
    return LayeredModel(layers, model.inputs, model.target, model.loss)


def fails_on_the_last_rank(micro_batch_size):
    if dist.get_rank() == 1:
        raise KeyError("no such block")
    return perceptron(micro_batch_size)


def in_one_process(model):
    """Return the loss and the gradient's norm."""
    values = model.inputs
    for layer in model.layers.values():
        values = layer(*values)
        values = values if isinstance(values, tuple) else (values,)
    loss = model.loss(values[0], model.target)
    loss.backward()
    gradients = [weight.grad for layer in model.layers.values() for weight in layer.parameters()]
    return loss.item(), torch.nn.utils.get_total_norm([each for each in gradients if each is not None]).item()
