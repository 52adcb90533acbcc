import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from datamodules import ImageFolderDataModule
from datamodules.sampling import Draw
from datamodules.workers import start_method
from lit_tasks import UserError
from lit_tasks.vision.preprocessing import Preprocessing
from tests.helpers import colour_folders


def prepared(root, **options):
    data = ImageFolderDataModule(root, batch_size=8, **options)
    data.setup("fit")
    return data


def epoch(loader):
    return torch.cat([batch["image"] for batch in loader])


@pytest.mark.parametrize("area", [0.5, 1])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_second_epoch_reads_no_file_and_gives_what_the_files_would(area, workers):
    if workers and start_method() != "fork":
        pytest.skip("only forked workers share a cache")
    colour_folders(Path("data"), 5)
    options = {"min_crop_area": area, "vertical_flip": True}
    expected = epoch(prepared("data", cache_megabytes=0, **options).train_dataloader())
    own = prepared("data", **options).train_dataloader()
    processes = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    loader = DataLoader(own.dataset, batch_sampler=own.batch_sampler, collate_fn=own.collate_fn, **processes)
    assert torch.equal(epoch(loader), expected) and expected.is_contiguous(memory_format=torch.channels_last)
    Path("data").rename("gone")
    assert torch.equal(epoch(loader), expected)
    loader.dataset[Draw(0, 0)]["image"].zero_()  # workers filled the cache, and no caller can spoil it
    assert torch.equal(epoch(loader), expected)


def test_the_cache_keeps_only_what_fits_and_a_spawned_worker_starts_afresh():
    colour_folders(Path("data"), 5)
    dataset = prepared("data", min_crop_area=1, cache_megabytes=1).dataset("train")
    images = [dataset[item]["image"] for item in range(12)]
    assert len(stored := pickle.dumps(dataset)) < 10_000 and torch.equal(pickle.loads(stored)[3]["image"], images[3])
    Path("data").rename("gone")
    fitting = int(0.8 * 2**20 / (3 * 224 * 224))
    assert all(torch.equal(dataset[item]["image"], images[item]) for item in range(fitting))
    with pytest.raises(UserError, match="is not a file"):
        dataset[fitting]


def test_threads_change_nothing(colours):
    alone = epoch(prepared(colours).train_dataloader())
    torch.set_num_threads(3)
    try:
        assert torch.equal(epoch(prepared(colours).train_dataloader()), alone)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("resize", ["stretch", "pad"])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "nearest"])
def test_training_resizes_as_validation_does(resize, interpolation):
    pixels = np.random.default_rng(0).integers(256, size=(50, 90, 3), dtype=np.uint8)
    geometry = Preprocessing(32, resize, interpolation)
    assert np.abs(geometry.fit(pixels).astype(int) - geometry.pixels(Image.fromarray(pixels))).max() <= 1
