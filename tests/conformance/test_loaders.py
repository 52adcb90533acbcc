"""Plain DataLoaders in the place of our data modules."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import lit_tasks
from tests.codec.parts import tiny
from tests.conformance.workloads import Spy
from tests.helpers import classifier, regressor, trainer
from tests.voice.helpers import voice

LABELS = torch.arange(12) % 3
COLUMN = LABELS[:, None].float()
IMAGES = (
    torch.rand(12, 3, 32, 32, generator=torch.Generator().manual_seed(0)) + torch.eye(3)[LABELS, :, None, None]
) / 2
CLASSES = ["red", "green", "blue"]


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=4)


@pytest.mark.parametrize("mode", ["probe", "finetune"])
def test_a_classifier_learns_the_labels(mode):
    task, loop = classifier(classes=CLASSES, mode=mode), trainer(max_epochs=8)
    loop.fit(task, loader(IMAGES, LABELS), loader(IMAGES, LABELS))
    loop.save_checkpoint("plain.ckpt")
    loaded = lit_tasks.load("plain.ckpt")
    assert loaded.classes == CLASSES
    assert torch.cat(trainer().predict(loaded, loader(IMAGES))).argmax(1).equal(LABELS)


def test_a_regressor_answers_in_the_targets_units():
    targets = 5000 + 1000 * COLUMN
    task = regressor(targets=["grams"], mode="probe")
    trainer().fit(task, *[loader(IMAGES, targets)] * 2)
    assert (torch.cat(trainer().predict(task, loader(IMAGES))) - targets).abs().max() < 300


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize(
    ("make", "good", "bad", "message"),
    [
        (lambda: classifier(classes=CLASSES), LABELS, LABELS + 1, "3"),
        (lambda: classifier(classes=CLASSES), LABELS, LABELS - 1, "-1"),
        (lambda: classifier(classes=CLASSES), LABELS, LABELS + 0.5, "class"),
        (lambda: regressor(targets=["a"]), COLUMN, COLUMN.log(), "finite"),
        (lambda: regressor(targets=["a"]), COLUMN, COLUMN[:, 0], "Give each a column"),
        (lambda: regressor(targets=["a"]), COLUMN, IMAGES[:, :2, 0, 0], "shape"),
    ],
)
def test_wrong_labels_are_refused_before_a_step(make, good, bad, message, split):
    loop = trainer(max_epochs=1, num_sanity_val_steps=-1)
    labels = {"train": good, "val": good} | {split: bad}
    with pytest.raises(lit_tasks.UserError, match=message):
        loop.fit(make(), loader(IMAGES, labels["train"]), loader(IMAGES, labels["val"]))
    assert loop.global_step == 0


def test_a_codec_trains_on_bare_audio():
    task, spy, audio = tiny(), Spy(), torch.randn(8, 1, 400) / 8
    trainer(max_epochs=2, callbacks=[spy], enable_checkpointing=False).fit(task, loader(audio), loader(audio[:2]))
    assert len(task.history) == 2 and any(name.startswith("generator.encoder") for name in spy.moved())
    with pytest.raises(lit_tasks.UserError, match=r"\[batch, 1, samples\]"):
        trainer(max_epochs=1).fit(tiny(), loader(audio[:, 0]))


def test_a_voice_names_the_data_module_that_it_needs():
    with pytest.raises(lit_tasks.UserError, match="VoiceDataModule"):
        trainer(max_epochs=1).fit(voice(), loader(IMAGES))
