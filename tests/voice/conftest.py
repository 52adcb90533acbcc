import pytest

import cli
from datamodules import prepare_voice
from datamodules.voice.demo import write_clips, write_encoder
from tests.voice.gpt_helpers import FIT_GPT
from tests.voice.helpers import FIT, webui_folder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A list of eight recordings of one to two seconds."""
    return write_clips(tmp_path_factory.mktemp("clips"), 8)


@pytest.fixture(scope="session")
def experiment(tmp_path_factory, clips, encoder, cache):
    return prepare_voice(clips, tmp_path_factory.mktemp("experiment") / "singer", encoder, device="cpu")


@pytest.fixture(scope="session")
def webui(tmp_path_factory):
    return webui_folder(tmp_path_factory.mktemp("webui"))


@pytest.fixture(scope="session")
def tuned(tmp_path_factory, experiment):
    """A finished LoRA run of three epochs of four steps, which tests must not change."""
    folder = tmp_path_factory.mktemp("tuned")
    options = ["--data.root", experiment, "--trainer.max_epochs", 3, "--lora.every_n_epochs", 2]
    options += ["--trainer.log_every_n_steps", 2, "--trainer.default_root_dir", folder]
    assert cli.main([*FIT, *map(str, options)]) == 0
    return folder


@pytest.fixture(scope="session")
def first_stage(tmp_path_factory, experiment, tuned):
    """A finished run of six epochs on the tokens of `tuned`, which tests must not change."""
    folder = tmp_path_factory.mktemp("first_stage")
    options = ["--data.root", experiment, "--data.codebook", tuned / "checkpoints/last.ckpt", "--trainer.max_epochs", 6]
    assert cli.main([*FIT_GPT, *map(str, options), f"--trainer.default_root_dir={folder}"]) == 0
    return folder
