import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from datamodules import ImageFolderDataModule, VoiceDataModule, demo_data


@pytest.fixture(autouse=True)
def own_cache(isolated, monkeypatch):
    monkeypatch.setenv("LIT_TASKS_CACHE", str(Path("cache").absolute()))


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def folder_in_its_place(path):
    path.unlink()
    (path / "inner").mkdir(parents=True)


def file_for_its_folder(path):
    shutil.rmtree(path.parent)
    path.parent.touch()


DAMAGE = {
    "empty": rewritten(lambda data: b""),
    "truncated": rewritten(lambda data: data[: len(data) // 2]),
    "flipped": rewritten(flipped),
    "missing": Path.unlink,
    "a folder": folder_in_its_place,
    "its folder is a file": file_for_its_folder,
}


def entries(change):
    def edit(data):
        ((key, files),) = json.loads(data).items()
        return json.dumps({key: [[name, change(facts)] for name, facts in files]}).encode()

    return rewritten(edit)


CHECK_DAMAGE = DAMAGE | {
    "short entries": entries(lambda facts: facts[:1]),
    "wrong types": entries(lambda facts: 7),
    "wrong values": entries(lambda facts: [facts[0], "0" * 24, "0" * 24]),
    "nested": rewritten(lambda data: b"[" * 100_000),
}


@pytest.mark.parametrize("kind", CHECK_DAMAGE)
def test_a_damaged_check_is_made_again(colours, kind):
    def fingerprint():
        (data := ImageFolderDataModule(colours)).setup("fit")
        return data.fingerprint()

    before = fingerprint()
    (file,) = Path("cache").rglob("*.json")
    content = file.read_bytes()
    CHECK_DAMAGE[kind](file)
    assert fingerprint() == before and file.read_bytes() == content


def tensors(change):
    def edit(path):
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        path.write_bytes(safetensors.torch.save(change(safetensors.torch.load(path.read_bytes())), metadata))

    return edit


FEATURE_DAMAGE = DAMAGE | {
    "no mel": tensors(lambda stored: {name: stored[name] for name in ("speech", "spectrum")}),
    "no speech": tensors(lambda stored: {"mel": stored["mel"]}),
    "another shape": tensors(lambda stored: stored | {"speech": stored["speech"].flatten()}),
    "another type": rewritten(lambda data: data.replace(b'"F32"', b'"I32"', 1)),
    "no checksum": rewritten(lambda data: safetensors.torch.save(safetensors.torch.load(data))),
    "another clip's": lambda path: shutil.copy(min(set(path.parent.iterdir()) - {path}), path),
}


@pytest.mark.parametrize("during_the_run", [False, True])
def test_damaged_features_are_made_again(during_the_run):
    def first_item():
        (data := VoiceDataModule(demo=True)).setup("fit")
        return data.items["train"][0]

    item = first_item()
    before = [part.clone() for part in item.load()]
    for kind, damage in reversed(FEATURE_DAMAGE.items()):
        damage(item.cached)
        assert during_the_run or first_item() == item, kind
        for part, expected in zip(item.load(), before, strict=True):
            assert part.dtype == expected.dtype and torch.equal(part, expected), kind
        written = item.cached.stat().st_ino
        item.load()
        assert item.cached.stat().st_ino == written, kind


def contents():
    files = (path for path in Path("cache").glob("*demo-[12]/**/*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in files}


@pytest.mark.parametrize("workload", ["classify", "regress", "codec", "voice"])
@pytest.mark.slow
def test_damaged_demo_data_is_made_again_without_torchs_random_numbers(workload):
    state = torch.get_rng_state()
    place, before = demo_data(workload), contents()
    # One file of each kind, and each kind of damage.
    files = list({re.sub(r"\d\d+", "", str(path)): path for path in sorted(before)}.values())
    for turn in range(max(len(files), len(DAMAGE))):
        file, kind = files[turn % len(files)], list(DAMAGE)[turn % len(DAMAGE)]
        DAMAGE[kind](file)
        assert demo_data(workload) == place and contents() == before, (file, kind)
    assert torch.equal(torch.get_rng_state(), state)
    times = [path.stat().st_mtime_ns for path in before]
    demo_data(workload)
    assert [path.stat().st_mtime_ns for path in before] == times


def test_a_file_that_the_user_put_beside_the_demo_data_stays():
    table = demo_data("regress")
    table.with_name("mine.csv").write_bytes(b"mine")
    table.unlink()
    assert demo_data("regress").is_file() and table.with_name("mine.csv").read_bytes() == b"mine"


def test_a_cache_that_cannot_be_made_is_named(run):
    Path("cache").touch()
    assert "LIT_TASKS_CACHE" in run("fit", "--config", "regress-demo", status=1).err
