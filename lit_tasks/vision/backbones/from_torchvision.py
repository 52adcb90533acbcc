"""torchvision's classifiers as backbones."""

from typing import Any

from torch import Tensor, nn
from torchvision import models

from lit_tasks.errors import UserError, suggestion
from lit_tasks.vision.backbones.base import Backbone, architecture_only, fetching
from lit_tasks.vision.preprocessing import IMAGENET_MEAN, IMAGENET_STD

# Each auxiliary classifier's last layer, and the weight of its loss.
_AUXILIARY = {"googlenet": (("aux1.fc2", "aux2.fc2"), 0.3), "inception_v3": (("AuxLogits.fc",), 0.4)}
_INCEPTION_SIZE = 299


class TorchvisionBackbone(Backbone):
    def __init__(self, model: nn.Module, spec: dict[str, Any]) -> None:
        head = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
        super().__init__(model, spec, [head])
        # SqueezeNet classifies every position and pools afterwards, so its features stay a map.
        self.yields_maps = isinstance(model, models.SqueezeNet)

    def forward(self, images: Tensor) -> tuple[Tensor, list[tuple[float, Tensor]]]:
        model: Any = self.model
        if self.yields_maps:
            return model.classifier[0](model.features(images)), []
        output = model(images)
        if isinstance(output, Tensor):
            return output, []
        weight = _AUXILIARY[self.spec["name"]][1]
        return output[0], [(weight, extra) for extra in output[1:] if extra is not None]

    def prepare_auxiliary_heads(self, outputs: int, trained: bool) -> None:
        if not getattr(self.model, "aux_logits", False):
            return
        if trained and self.spec["name"] == "inception_v3" and self.spec["size"] < _INCEPTION_SIZE:
            raise UserError(f"Inception's auxiliary head needs --model.image_size {_INCEPTION_SIZE} or more.")
        for name in _AUXILIARY[self.spec["name"]][0]:
            old: Any = self.model.get_submodule(name)
            self.model.set_submodule(name, nn.Linear(old.in_features, outputs))


def create(name: str, pretrained: bool, image_size: int | None) -> Backbone:
    spec = describe(name, image_size, from_imagenet=pretrained)
    if not pretrained:
        return rebuild(spec)
    with fetching(f"torchvision/{name}"):
        # The first generation is what jetson-inference starts from, and has the usual input size.
        model = models.get_model(name, weights=next(iter(models.get_model_weights(name))))
    return TorchvisionBackbone(model, spec)


def describe(name: str, image_size: int | None, from_imagenet: bool) -> dict[str, Any]:
    known = models.list_models(models)
    if name not in known:
        raise UserError(f"torchvision has no classifier '{name}'.{suggestion(name, known)}")
    options: dict[str, Any] = {}
    if name in _AUXILIARY:
        # The pretrained builds rescale their input, which their weights do not record.
        options = {"transform_input": from_imagenet, "aux_logits": name == "inception_v3" or not from_imagenet}
    size = image_size or (_INCEPTION_SIZE if name == "inception_v3" else 224)
    spec = {"library": "torchvision", "name": name, "size": size, "options": options}
    return spec | {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}


def rebuild(spec: dict[str, Any]) -> Backbone:
    describe(spec["name"], None, False)  # its detectors would download a backbone
    # Their own initialiser takes minutes and is no better than torch's.
    quick = {"init_weights": False} if spec["name"] in _AUXILIARY else {}
    return TorchvisionBackbone(models.get_model(spec["name"], **architecture_only(spec["options"]), **quick), spec)
