"""The image cases' peers: the loader of the jetson-inference trainer's fork, and a plain timm loop."""

from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

_TO_FLOATS = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
_BICUBIC = transforms.InterpolationMode.BICUBIC


def trainers_loader(root: Path, workers: int) -> DataLoader[Any]:
    steps = [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.RandomCrop(96),
        transforms.ColorJitter(brightness=0.5, contrast=0.5, hue=0.5),
    ]
    photos = ImageFolder(root / "train", transforms.Compose([*steps, *_TO_FLOATS]))
    return DataLoader(photos, batch_size=8, shuffle=True, num_workers=workers)


class TimmLoop:
    """Fine-tunes with AdamW's defaults, and with our own size, augmentation and batch size."""

    def __init__(self, name: str, pretrained: bool, root: Path, device: str) -> None:
        import timm

        crop = [transforms.RandomResizedCrop(224, (0.5, 1), interpolation=_BICUBIC), transforms.RandomHorizontalFlip()]
        train = ImageFolder(root / "train", transforms.Compose([*crop, *_TO_FLOATS]))
        val = ImageFolder(root / "val", transforms.Compose([transforms.Resize((224, 224), _BICUBIC), *_TO_FLOATS]))
        options: dict[str, Any] = {"num_workers": 8, "persistent_workers": True} if device == "cuda" else {}
        self._train, self._val = DataLoader(train, 16, shuffle=True, **options), DataLoader(val, 16, **options)
        self._model = timm.create_model(name, pretrained=pretrained, num_classes=len(train.classes)).to(device)
        self._optimizer, self._device = torch.optim.AdamW(self._model.parameters()), device

    def train(self, epochs: int) -> None:
        self._model.train()
        for _ in range(epochs):
            for images, classes in self._train:
                self._optimizer.zero_grad()
                logits = self._model(images.to(self._device))
                torch.nn.functional.cross_entropy(logits, classes.to(self._device)).backward()
                self._optimizer.step()

    @torch.no_grad()
    def accuracy(self) -> float:
        self._model.eval()
        right = [self._model(images.to(self._device)).argmax(1).cpu() == classes for images, classes in self._val]
        return float(torch.cat(right).double().mean())
