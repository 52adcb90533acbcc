"""How far published runs were from their predictions, by the kind of model."""

from schedule_model.costs.transformer import Transformer

# What nine runs in ten took of their prediction, with their model's family left out of the fit.
# `python -m benchmarks.schedule_modern` prints them.
RANGES = {"dense models": (0.88, 1.19), "mixtures of experts": (0.85, 1.33)}


def kind_of(shape: Transformer) -> str:
    return "mixtures of experts" if shape.experts else "dense models"
