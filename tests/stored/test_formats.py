"""Files that the first release wrote still open, and mean the same."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import soundfile
import torch
import yaml

import lit_tasks
import schedule_model
from datamodules import ImageFolderDataModule, ImageTableDataModule
from datamodules.voice.layout import Layout
from tests.helpers import checkpoint, differing, metrics, relative_error, rows_of
from tests.stored.answers import PHOTOS, answers

FILES = Path(__file__).parent / "files"
each_run = pytest.mark.parametrize("name", ["classify", "regress", "codec", "voice"])


@pytest.fixture(autouse=True)
def copied(isolated):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)


def last(name):
    return f"{name}/checkpoints/last.ckpt"


def stored_answers(name):
    return safetensors.torch.load_file("answers.safetensors")[name]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def keys_of(value):
    """Name every key of nested JSON values."""
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item)}
    items = value.items() if isinstance(value, dict) else ()
    return {f"{key}/{inner}" for key, item in items for inner in {"", *keys_of(item)}}


def test_the_files_are_small_and_name_no_machines_folder():
    contents = {path: path.read_bytes() for path in FILES.rglob("*") if path.is_file()}
    assert 0 < sum(map(len, contents.values())) < 2_000_000
    assert not [path for path, data in contents.items() if re.search(rb"/(tmp|home|root|Users|work)/", data)]


@each_run
def test_a_checkpoint_gives_the_same_answers(name):
    assert relative_error(answers(name, lit_tasks.load(last(name))), stored_answers(name)) < 1e-4


@each_run
def test_a_run_resumes_with_its_config(run, name):
    before, scores, config = checkpoint(name), metrics(name), Path(name, "config.yaml")
    settings, end = yaml.safe_load(config.read_bytes()), before["global_step"] + 3
    run("fit", "--config", config, "--ckpt_path", last(name), "--trainer.max_steps", end)
    after, history = checkpoint(name), before["lit_tasks"]["history"]
    assert after["global_step"] == end and differing(before["state_dict"], after["state_dict"])
    assert after["lit_tasks"]["history"][: len(history)] == history
    for old, new in zip(before["optimizer_states"], after["optimizer_states"], strict=True):
        counts = [max(state["step"] for state in each["state"].values()) for each in (old, new)]
        assert counts[1] == counts[0] + 3
    assert scores.keys() <= metrics(name).keys()
    assert keys_of(settings | {"trainer": None}) <= keys_of(yaml.safe_load(config.read_bytes()))
    assert rows_of(FILES / name / "split.csv")[0].keys() <= rows_of(f"{name}/split.csv")[0].keys()


@pytest.mark.parametrize(("name", "kind"), [("classify", ImageFolderDataModule), ("regress", ImageTableDataModule)])
def test_a_split_is_read_back(name, kind):
    data = kind(table=f"{name}/split.csv", root=".", split_seed=1)
    data.setup("fit")
    found = {Path(sample.path).resolve(): split for split in ("train", "val") for sample in data.samples[split]}
    assert found == {Path(row["image"]).resolve(): row["split"] for row in rows_of(f"{name}/split.csv")}


@pytest.mark.parametrize("ending", ["ltc", "npy"])
def test_codes_decode(ending):
    lit_tasks.load(last("codec")).decode_files(f"exports/0.{ending}", "heard.wav")
    heard, rate = soundfile.read("heard.wav")
    assert rate == 8000 and np.abs(heard - stored_answers("codec").flatten().numpy()).max() < 1e-4


@pytest.mark.parametrize("source", [["exports/academicodec.pth", "--sample_rate", 8000], ["exports/encodec"]])
def test_a_codecs_export_is_read_back(run, source):
    run("import", *source, "--output", "again.ckpt")
    assert relative_error(answers("codec", lit_tasks.load("again.ckpt")), stored_answers("codec")) < 1e-4


@pytest.mark.parametrize("file", ["voice_e2_s3_l1.pth", "voice.safetensors"])
def test_a_voices_export_is_read_back(file):
    task = lit_tasks.VoiceLoRA(base="demo", size="tiny", init_from=f"exports/{file}", val_draws=1, val_samples=0)
    assert relative_error(answers("voice", task), stored_answers("voice")) < 1e-4


def test_a_checkpoint_with_extras_and_a_calibration_gives_the_same_predictions():
    found = lit_tasks.load("extras/last.ckpt").predict(list(PHOTOS))
    assert found == [pytest.approx(row, abs=1e-3) for row in read_json("extras/predictions.json")]


def test_an_experiment_names_its_encoder():
    assert Layout(Path("experiment")).encoder() == checkpoint("voice")["lit_tasks"]["encoder"]


def test_an_image_models_exports_are_still_written_alike():
    task = lit_tasks.load(last("classify"))
    (path,) = task.export("safetensors", "again.safetensors")
    old, new = (safetensors.safe_open(file, "pt") for file in ("exports/classify.safetensors", path))
    described, now = (json.loads(file.metadata()["lit_tasks"]) for file in (old, new))
    assert old.keys() == new.keys() and described.items() <= now.items()

    session = onnxruntime.InferenceSession("exports/classify.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["lit_tasks"]).items() <= now.items()
    images = torch.stack([task.preprocessing(photo) for photo in PHOTOS])
    (chances,) = session.run(["probabilities"], {"image": (images / 255).numpy()})
    assert relative_error(chances, stored_answers("classify").softmax(1)) < 1e-4


@pytest.mark.parametrize("file", ["schedule/plan.json", "schedule/profiled-plan.json"])
def test_a_plan_keeps_its_order_and_its_prediction(file):
    plan, stored = schedule_model.Plan.load(file), read_json(file)
    assert plan.schedule.rows() == stored["orders"] and plan.step_ms == pytest.approx(stored["predicted"]["step_ms"])


def test_a_profile_gives_the_same_plan():
    plan = schedule_model.Plan.load("schedule/profiled-plan.json")
    again = schedule_model.estimate(schedule_model.Profile.load("schedule/profile.json"), plan.layout)
    assert again.step_ms == pytest.approx(plan.step_ms)


def test_an_order_gives_the_same_result(run):
    times = ["--forward=1", "--backward=2", "--backward_input=1", "--backward_weight=1", "--comm=0.25"]
    run("schedule", "simulate", "--schedule", "schedule/order.csv", *times, "--output", "result.json")
    assert read_json("schedule/result.json").items() <= read_json("result.json").items()


def test_a_verification_keeps_its_keys(run):
    model = ["--function", "tests.schedule_model.models:perceptron"]
    run("schedule", "verify", "schedule/profiled-plan.json", *model, "--steps", 1, "--output", "verification.json")
    assert keys_of(read_json("schedule/verification.json")) <= keys_of(read_json("verification.json"))
