import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import VoiceDataModule
from datamodules.voice import buckets
from datamodules.voice.lists import Finder
from lit_tasks import UserError
from tests.helpers import write

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)
lengths = st.lists(st.integers(33, 1000), min_size=1, max_size=60)


def ready(root, **options):
    data = VoiceDataModule(root, **options)
    data.setup("fit")
    return data


@pytest.fixture
def copied(experiment):
    return shutil.copytree(experiment, Path("copy"))


@seeded
@given(lengths, st.integers(1, 3), st.integers(1, 6), st.integers(50, 4000), st.booleans())
def test_ranks_get_equal_numbers_of_batches_that_cover_every_clip(lengths, ranks, size, budget, by_budget):
    plan, limit = (buckets.batches_within, budget) if by_budget else (buckets.batches_of_size, size)
    epochs = [[plan(lengths, limit, rank, ranks, seed) for rank in range(ranks)] for seed in (1, 2)]
    assert len({len(hand) for epoch in epochs for hand in epoch}) == 1
    batches = [batch for hand in epochs[0] for batch in hand]
    assert {item for batch in batches for item in batch} == set(range(len(lengths)))
    for batch in batches:
        padded = len(batch) * max(lengths[item] for item in batch)
        assert (padded <= budget or len(batch) == 1) if by_budget else len(batch) == size
    if by_budget and ranks == 1:
        assert sum(map(len, batches)) == len(lengths)


def test_a_small_set_is_repeated_and_the_seed_sets_the_order(experiment):
    data = ready(experiment, batch_size=1)
    first, again, other = (data.plan_epoch(7, 0, 1, np.random.default_rng(seed)) for seed in (0, 0, 1))
    assert first == again != other and Counter(item for (item,) in first) == dict.fromkeys(range(7), 14)
    assert "goes through them 14 times" in data.findings.notes[-1]
    assert len(ready(experiment, batch_size=1, repeat_small=False).train_dataloader()) == 7


def test_a_frame_budget_holds_for_the_mel(experiment):
    sizes = [batch.frames for batch in ready(experiment, batch_frames=400).train_dataloader()]
    assert max(map(len, sizes)) > 1 and all(len(frames) * frames[0] <= 400 for frames in sizes)


def test_copies_of_a_clip_are_held_out_together(copied):
    (held,) = ready(copied).items["val"]
    shutil.copy(held.audio, copied / "5-wav32k/twin.wav")
    shutil.copy(copied / f"4-cnhubert/{held.name}.pt", copied / "4-cnhubert/twin.wav.pt")
    with (copied / "2-name2text.txt").open("a", encoding="utf-8") as table:
        table.write("twin.wav\tAA1\tNone\tah\n")
    assert {item.name for item in ready(copied).items["val"]} == {held.name, "twin.wav"}


def test_every_fault_is_named_before_training(copied):
    speech = torch.load(copied / "4-cnhubert/03.wav.pt", weights_only=True)
    write(copied / "5-wav32k/00.wav", "not audio" * 9000)
    write(copied / "4-cnhubert/01.wav.pt", "cut")
    torch.save(speech[..., :20], copied / "4-cnhubert/02.wav.pt")
    torch.save(speech * float("nan"), copied / "4-cnhubert/03.wav.pt")
    (copied / "4-cnhubert/04.wav.pt").unlink()
    with (copied / "2-name2text.txt").open("a", encoding="utf-8") as table:
        table.write("x.wav\tAA1\ny.wav\tQQ\tNone\tq\n../z.wav\tAA1\tNone\tz\n")
    with pytest.raises(UserError, match="7 problem") as refusal:
        ready(copied)
    causes = ["00.wav is damaged", "01.wav.pt is damaged", "from another recording", "not finite", "line 9 has 2 field"]
    assert all(cause in str(refusal.value) for cause in [*causes, "line 10: 'QQ'", "line 11: '../z.wav'"])
    data = ready(copied, skip_bad=True)
    assert sorted(item.name for split in data.items.values() for item in split) == ["05.wav", "06.wav", "07.wav"]
    assert len(data.findings.skipped) == 7 and "04.wav is left out" in data.findings.notes[0]


def test_the_cache_follows_content_and_mends_itself(copied, monkeypatch):
    monkeypatch.setenv("LIT_TASKS_CACHE", "cache")
    data = ready(copied)
    item = data.items["train"][0]
    before = item.load().mel.clone()
    item.cached.write_bytes(item.cached.read_bytes()[:5000])
    assert torch.equal(ready(copied).items["train"][0].load().mel, before)
    with item.audio.open("r+b") as file:
        file.seek(4000)
        file.write(bytes(4000))
    changed = ready(copied, val_fraction=0)
    (same_name,) = (each for each in changed.items["train"] if each.name == item.name)
    assert not torch.equal(same_name.load().mel, before)


def test_a_second_start_reads_no_clip_and_unused_features_are_pruned(copied, monkeypatch):
    monkeypatch.setenv("LIT_TASKS_CACHE", "cache")
    item = ready(copied).items["train"][0]
    stale, recent = (shutil.copy(item.cached, item.cached.with_stem(name)) for name in ("stale", "recent"))
    for path in (stale, item.cached):
        os.utime(path, (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr("datamodules.voice.experiment._digest", lambda path: pytest.fail(f"{path} was read again"))
        assert ready(copied).items["train"][0] == item
    assert [path.exists() for path in (stale, recent, item.cached)] == [False, True, True]
    before = item.load().mel.clone()
    shutil.rmtree("cache")
    assert torch.equal(item.load().mel, before)


def test_a_list_finds_a_folder_whose_accent_is_split_off():
    recording = write("cafe\u0301/a.wav", "")
    (entry,) = Finder("en", None, None).entries(write("clips.list", "caf\u00e9\\a.wav|me|en|Hi.\n"))
    assert entry.fault is None and entry.path.samefile(recording)
