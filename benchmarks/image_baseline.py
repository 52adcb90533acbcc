"""The image cases' peers: torchvision's usual loader, and a plain timm loop."""

from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

_TO_FLOATS = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
_BICUBIC = transforms.InterpolationMode.BICUBIC
# What our data modules do by default.
_CROP_AND_FLIP = [
    transforms.RandomResizedCrop(224, (0.5, 1), interpolation=_BICUBIC),
    transforms.RandomHorizontalFlip(),
]


def torchvision_loader(root: Path, workers: int, jitter: float) -> DataLoader[Any]:
    """Like ours, it gives bytes, and leaves floats and normalisation to the network."""
    colours = [transforms.ColorJitter(brightness=jitter, contrast=jitter, hue=jitter)] if jitter else []
    photos = ImageFolder(root / "train", transforms.Compose([*_CROP_AND_FLIP, *colours, transforms.PILToTensor()]))
    return DataLoader(photos, batch_size=16, shuffle=True, num_workers=workers)


class TimmLoop:
    """Fine-tunes with AdamW, a warm-up and a cosine schedule, and with our own size, augmentation and batch size."""

    def __init__(self, name: str, pretrained: bool, root: Path, device: str, epochs: int) -> None:
        import timm

        train = ImageFolder(root / "train", transforms.Compose([*_CROP_AND_FLIP, *_TO_FLOATS]))
        val = ImageFolder(root / "val", transforms.Compose([transforms.Resize((224, 224), _BICUBIC), *_TO_FLOATS]))
        options: dict[str, Any] = {"num_workers": 8, "persistent_workers": True} if device == "cuda" else {}
        self._train, self._val = DataLoader(train, 16, shuffle=True, **options), DataLoader(val, 16, **options)
        self._model = timm.create_model(name, pretrained=pretrained, num_classes=len(train.classes)).to(device)
        self._optimizer, self._device = torch.optim.AdamW(self._model.parameters()), device
        self._schedule = torch.optim.lr_scheduler.OneCycleLR(
            self._optimizer, 1e-3, epochs * len(self._train), pct_start=0.1, cycle_momentum=False
        )

    def epoch(self) -> None:
        self._model.train()
        for images, classes in self._train:
            self._optimizer.zero_grad()
            logits = self._model(images.to(self._device))
            torch.nn.functional.cross_entropy(logits, classes.to(self._device)).backward()
            self._optimizer.step()
            self._schedule.step()

    @torch.no_grad()
    def accuracy(self) -> float:
        self._model.eval()
        right = [self._model(images.to(self._device)).argmax(1).cpu() == classes for images, classes in self._val]
        return float(torch.cat(right).double().mean())
