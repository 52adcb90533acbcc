"""Several ranks and nodes must give what one process would."""

import json
import os
import pydoc
import sys
from pathlib import Path

import lightning
import pytest
import soundfile
import torch

import cli
import lit_tasks
from datamodules import ImageFolderDataModule
from lit_tasks.voice import flow
from tests import ranks
from tests.helpers import AUDIO, checkpoint, classifier, differing, metrics, rows_of, trainer
from tests.scaling.workloads import NAMES, STEPS_AN_EPOCH, final_weights, in_folder


def test_two_ranks_end_alike_and_score_as_one_process_does(run, unbroken):
    assert checkpoint(unbroken.folder)["global_step"] == 3 * STEPS_AN_EPOCH
    assert not differing(*(final_weights(unbroken.folder, rank) for rank in (0, 1)))
    run("validate", "--ckpt_path", unbroken.folder / "checkpoints/best.ckpt", "--output", "metrics.json")
    assert metrics(".") == pytest.approx({name: metrics(unbroken.folder)[name] for name in metrics(".")}, rel=1e-5)
    assert "Run folder" in unbroken.ends[0].err and unbroken.ends[1].err == unbroken.ends[1].out == ""


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "flags"), [("nodes", ["--trainer.num_nodes=2"]), ("slurm", [])])
def test_two_nodes_equal_two_ranks(unbroken, launcher, flags):
    ranks.command(*unbroken.fit, *flags, *in_folder("run"), launcher=launcher)
    for rank in (0, 1):
        assert not differing(final_weights("run", rank), final_weights(unbroken.folder))
    assert metrics("run") == metrics(unbroken.folder)


@pytest.mark.slow
def test_validate_on_two_ranks(unbroken):
    best = f"--ckpt_path={unbroken.folder}/checkpoints/best.ckpt"
    first, second = ranks.command("validate", best, "--trainer.accelerator=cpu", "--output=metrics.json")
    assert metrics(".") == pytest.approx({name: metrics(unbroken.folder)[name] for name in metrics(".")}, rel=1e-5)
    assert "val/loss" in first.out and second.out == ""


class VoiceWithFixedNoise(lit_tasks.VoiceLoRA):
    """Has no dropout, and gives a clip the same noise on whichever rank it falls."""

    def _attempt(self, batch, features, mel, draws):
        each = [flow.fixed_draws(clip[None], int(clip.sum().abs()))[:3] for clip in mel]
        halvings = None if draws.halvings is None else torch.full_like(draws.halvings, 3)
        return super()._attempt(batch, features, mel, flow.Draws(*map(torch.cat, zip(*each, strict=True)), halvings))

    def on_train_batch_start(self, *arguments):
        super().on_train_batch_start(*arguments)
        self.eval()

    def configure_optimizers(self):
        # Adam turns the rounding of a gradient that is nearly zero into a whole step.
        return torch.optim.SGD([each for each in self.parameters() if each.requires_grad], self.hparams["lr"])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_per_sample_mean_matches_one_process_on_the_same_global_batch(run, commands, name):
    # Adapters leave batch norm frozen. Classification's last batch is uneven, and the codec's warm-up has no critics.
    flags = {
        "classify": ["--model.mode=lora", "--model.optimizer=sgd", "--trainer.limit_train_batches=3"],
        "regress": ["--model.optimizer=sgd"],
        "codec": ["--model.revive_below=0", "--model.discriminator_start=99", "--model.feature_weight=0"],
        "voice": [f"--model={__name__}.VoiceWithFixedNoise", "--model.lr=0.5"],
    }[name]
    fit = [*commands(name), *flags, "--trainer.max_epochs=2"]
    if name == "codec":  # the codebooks start from the first rank's batches alone
        run(*fit, "--trainer.max_steps=1", *in_folder("start"))
        fit += ["--model.init_from=start/checkpoints/last.ckpt", "--trainer.max_epochs=1"]
    ranks.command(*fit, *in_folder("two"))
    run(*fit, "--data.batch_size=4", *in_folder("one"))
    run(*fit, "--data.batch_size=4", "--data.seed=1", *in_folder("other"))
    two, one, other = (checkpoint(folder)["state_dict"] for folder in ("two", "one", "other"))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=1e-4)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(two, other, atol=1e-4, rtol=1e-4)


def predicts(*arguments):
    """Return the files that this rank opened for writing."""
    opened = []
    sys.addaudithook(lambda event, details: event == "open" and details[1] == "x" and opened.append(details[0]))
    assert cli.main(arguments) == 0
    return [path for path in map(str, opened) if path.startswith("two")]


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_one_rank_writes_a_prediction_for_each_input(run, unbroken, colours, count):
    images = unbroken.name in ("classify", "regress")
    Path("in").mkdir()
    for number in range(count):
        if images:
            Path(f"in/{number}.png").write_bytes((colours / f"val/red/{number}.png").read_bytes())
        else:
            samples, rate = soundfile.read(AUDIO / "plain_16k.wav")
            soundfile.write(f"in/{number}.wav", samples[: 12_000 + 2000 * number], rate)
    predict = ["predict", f"--ckpt_path={unbroken.folder}/checkpoints/best.ckpt", "--input=in"]
    first, second = ranks.call(predicts, *predict, "--output=two/", "--trainer.accelerator=cpu")
    assert (len(first), second) == (1 if images else count, [])
    run(*predict, "--output=one/")
    if images:
        two, one = (rows_of(f"{folder}/predictions.csv") for folder in ("two", "one"))
        assert [row["path"] for row in two] == [f"in/{number}.png" for number in range(count)]
        last = [[float([*row.values()][-1]) for row in rows] for rows in (two, one)]
        assert last[0] == pytest.approx(last[1], rel=1e-5)
    else:
        for number in range(count):
            assert Path(f"two/{number}.wav").read_bytes() == Path(f"one/{number}.wav").read_bytes()


class CountedScans(ImageFolderDataModule):
    def scan(self, stage):
        Path(f"scanned-by-{self.trainer.global_rank}").touch(exist_ok=False)
        super().scan(stage)


def fits_counting_scans(root):
    data = CountedScans(root)
    trainer(devices=2, max_steps=1).fit(classifier(), data)
    return len(data.samples["train"])


def test_the_data_is_checked_once_on_a_node(colours):
    assert ranks.call(fits_counting_scans, colours) == [21, 21]
    assert [path.name for path in Path().glob("scanned-*")] == ["scanned-by-0"]


def test_faulty_data_is_named_once_and_stops_every_rank(commands):
    first, second = ranks.start(*commands("classify"), "--data.root=nowhere").wait()
    assert (first.status, second.status, second.err) == (1, 1, "")
    assert "nowhere" in first.err and "Traceback" not in first.err and not list(Path("runs").iterdir())


def with_own_flags(common, own):
    return cli.main([*common, *own[int(os.environ["NODE_RANK"])]])


@pytest.mark.parametrize("what", ["the data", "--model.lr", "the checkpoint to resume from"])
def test_nodes_that_disagree_are_stopped(two_ranks, colours, what):
    unbroken = two_ranks("classify")
    own = {"the data": f"--data.root={colours}", "--model.lr": "--model.lr=0.5"}
    flag = own.get(what, f"--ckpt_path={unbroken.folder}/checkpoints/best.ckpt")
    fit = [*unbroken.fit, "--trainer.num_nodes=2"]
    for end in ranks.Job(with_own_flags, fit, [[], [flag]], launcher="nodes").wait():
        assert end.status == 1 and f"Ranks 0 and 1 disagree about {what}" in end.err, end.err


@pytest.mark.slow
def test_a_notebook_gets_the_task_back_from_its_ranks(unbroken):
    (folder,) = ranks.call(fits_in_a_notebook, unbroken.folder, ranks=1)
    assert not differing(final_weights(folder), final_weights(unbroken.folder))
    assert json.loads(Path(folder, "best.json").read_text(encoding="utf-8")) == metrics(unbroken.folder)
    assert Path(folder, "export").exists()


def fits_in_a_notebook(unbroken):
    saved = checkpoint(unbroken)
    lightning.seed_everything(0, verbose=False)
    task = pydoc.locate(saved["lit_tasks"]["class_path"])(**saved["hyper_parameters"])
    data = pydoc.locate(saved["lit_tasks"]["data_class_path"])(**saved["datamodule_hyper_parameters"])
    trainer(devices=2, strategy="ddp_notebook", max_epochs=3, num_sanity_val_steps=0).fit(task, data)
    Path("notebook").mkdir()
    torch.save(task.state_dict(), "notebook/rank0.pt")
    Path("notebook/best.json").write_text(json.dumps(task.best["scores"]), encoding="utf-8")
    task.export("safetensors", Path("notebook/export"))
    return "notebook"
