"""Small data, small models, and ways to run the real command."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from PIL import Image

import lit_tasks

REPOSITORY = Path(__file__).parents[1]
FORMATS = REPOSITORY / "tests/inputs/images/formats"
FOLDERS = REPOSITORY / "tests/inputs/images/folders"
TABLES = REPOSITORY / "tests/inputs/tables"
AUDIO = REPOSITORY / "tests/inputs/audio"
REFERENCE = REPOSITORY / "tests/reference"
COMMAND = [sys.executable, str(REPOSITORY / "cli.py")]

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's pipes, signals or file names")

TINY = {"backbone": "timm/test_resnet", "pretrained": False, "image_size": 32}
CLASSIFY = ["fit", "--config", "classify-demo", "--model.backbone", "timm/test_resnet", "--model.image_size", "32"]
REGRESS = ["fit", "--config", "regress-demo", "--model.image_size", "32"]
COLOURS = {"blue": (40, 60, 200), "green": (40, 180, 60), "red": (200, 40, 40)}

# Each good file of tests/inputs/audio: its duration, and the slack that its decoder is allowed, in seconds.
AUDIO_SECONDS = {
    **dict.fromkeys(["plain_16k.wav", "phone_8k.wav", "phone_8k_mulaw.wav", "lossless.flac", "lossy.ogg"], (2, 0)),
    **dict.fromkeys(["chapter.2/plain_16k.wav", "stereo_44k.wav", "right_channel_only.wav", "silent.wav"], (1.5, 0)),
    **dict.fromkeys(["float_over_full_scale.wav", "RECORDER01.WAV", "café 录音 (take 2).wav"], (1.5, 0)),
    **dict.fromkeys(["studio_48k_24bit.wav", "truncated.wav"], (1.25, 0)),
    **dict.fromkeys(["lossy.mp3", "mp3_named_as.wav"], (2, 0.06)),
    "voice_memo.m4a": (2, 0.1),
    "exactly_one_segment.wav": (1, 0),
    "very_short.wav": (0.005, 0),
}
BAD_AUDIO = {"truncated.flac": "is damaged", "no_samples.wav": "has no samples", "empty.wav": "is empty"}


def photo(path, colour=(128, 128, 128), seed=0, size=(40, 32)):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).normal(colour, 25, (size[1], size[0], 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def colour_folders(root, per_class, seed=0):
    for place, (name, colour) in enumerate(COLOURS.items()):
        for number in range(per_class):
            photo(root / name / f"{number}.png", colour, [seed, place, number])
    return root


def brightness_table(folder, rows=30, scale=1.0):
    """Grey photos whose target grows with their brightness."""
    lines = ["image,level"]
    for number in range(rows):
        level = 40 + 170 * (number * 7 % rows) / rows
        photo(folder / f"photos/{number}.png", (level,) * 3, number)
        lines.append(f"photos/{number}.png,{level * scale!r}")
    return write(folder / "table.csv", "\n".join(lines) + "\n")


def write(path, text, encoding="utf-8"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def symlink(link, target):
    try:
        Path(link).symlink_to(target)
    except OSError:
        if sys.platform != "win32":
            raise
        pytest.skip("Windows makes links only in developer mode")


def as_the_runtime_feeds(path, side):
    """Prepare a photo as jetson-inference does, without any of our code."""
    pixels = np.asarray(Image.open(path).convert("RGB"))
    steps = (np.float32(length) / np.float32(side) for length in pixels.shape[:2])
    rows, columns = ((np.arange(side, dtype=np.float32) * step).astype(int) for step in steps)
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    return ((pixels[rows][:, columns] / np.float32(255) - mean) / std).transpose(2, 0, 1)[None]


def trainer(**options):
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(**quiet | {"enable_checkpointing": "callbacks" in options} | options)


def fitted(task, data, epochs=1, **options):
    trainer(max_epochs=epochs, **options).fit(task, data)
    return task.eval()


class SyncIsAnError(lightning.Callback):
    """Makes waiting for a CUDA device raise, in the training batches with these numbers."""

    def __init__(self, *batches):
        self.batches = batches

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        if batch_idx in self.batches:
            torch.cuda.set_sync_debug_mode("error")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")

    on_exception = on_train_batch_end


def classifier(**options):
    lightning.seed_everything(0, verbose=False)
    return lit_tasks.ImageClassifier(**TINY | options)


def regressor(**options):
    lightning.seed_everything(0, verbose=False)
    return lit_tasks.ImageRegressor(**TINY | options)


def tiny_dinov2(folder, blind=False, size=32):
    """Save a Hugging Face backbone. A blind one gives every photo the same features."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": size, "patch_size": 8}
    model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    model.embeddings.patch_embeddings.projection.weight.data *= not blind
    model.save_pretrained(folder)
    return folder


def spawn(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=300, **options
    )


def checkpoint(run, name="last"):
    return torch.load(Path(run) / "checkpoints" / f"{name}.ckpt", weights_only=True, map_location="cpu")


def metrics(run):
    return json.loads((Path(run) / "metrics.json").read_text(encoding="utf-8"))


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def differing(first, second):
    assert first.keys() == second.keys()
    return [name for name in first if not torch.equal(first[name], second[name])]


def relative_error(ours, reference):
    """The largest absolute difference over the largest absolute reference value."""
    ours, reference = (np.asarray(torch.as_tensor(side).detach(), np.float64) for side in (ours, reference))
    assert ours.shape == reference.shape
    return np.abs(ours - reference).max() / np.abs(reference).max()
