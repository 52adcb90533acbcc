"""Training, importing and exporting the first stage."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import lit_tasks
from datamodules import VoiceTokenDataModule
from lit_tasks.voice.gpt import decoding, files
from lit_tasks.voice.gpt.batches import Example, collate
from lit_tasks.voice.gpt.bert import Bert, aligned_spans, mandarin_spans
from lit_tasks.voice.gpt.network import Shape, TokenNetwork
from lit_tasks.voice.text import read_aloud, read_runs
from lit_tasks.voice.text.symbols import IDS
from tests import ranks
from tests.helpers import checkpoint, differing, fitted, metrics, relative_error, write
from tests.voice.gpt_helpers import FIT_GPT, SPEECH, adjusted, write_bert

TINY = SPEECH / "tiny-e2.ckpt"


@pytest.fixture(scope="module")
def network():
    made = TokenNetwork(Shape(32, 4, 2))
    made.load_state_dict({key: adjusted(key, value.shape) for key, value in made.state_dict().items()})
    return made


def example(phonemes, tokens):
    return Example(torch.randint(732, (phonemes,)), torch.randint(1024, (tokens,)), torch.randn(1024, phonemes))


def webui(rows):
    """Only the two tables, as a WebUI folder needs no more."""
    write("logs/2-name2text.txt", "".join(f"{name}\t{said}\tNone\t{text}\n" for name, said, text, _ in rows))
    lines = (f"{name}\t{' '.join(map(str, tokens))}\n" for name, *_, tokens in rows)
    write("logs/6-name2semantic.tsv", "item_name\tsemantic_audio\n" + "".join(lines))
    return "logs"


ROWS = [(f"{number}.wav", "HH AH0 L OW1 .", "hello.", range(number, number + 20)) for number in range(4)]


def test_a_batch_equals_its_clips_in_training(network):
    torch.manual_seed(0)
    clips, weights = [example(3, 20), example(17, 4), example(9, 9)], list(network.parameters())
    together, alone = network.score(collate(clips)).loss, sum(network.score(collate([each])).loss for each in clips)
    assert relative_error(together, alone) < 1e-5
    for first, second in zip(*(torch.autograd.grad(loss, weights) for loss in (together, alone)), strict=True):
        assert relative_error(first, second) < 1e-4


def test_the_layers_in_a_chain_are_the_network():
    task = lit_tasks.VoiceGPT(size="small", dropout=0)
    chain = task.layered(2, 9)
    first, *others = chain.layers.values()
    logits = torch.nn.Sequential(*others)(first(*chain.inputs))
    batch = collate([Example(text, tokens, bert.T) for text, bert, tokens in zip(*chain.inputs, strict=True)])
    torch.testing.assert_close(chain.loss(logits, chain.target), task.model.score(batch).loss / batch.predictions)
    assert {*torch.nn.Sequential(first, *others).parameters()} == {*task.parameters()}


def test_a_batch_equals_its_texts_in_decoding(network):
    torch.manual_seed(0)
    texts, prompt = [example(count, 0) for count in (5, 19, 12, 8)], torch.tensor([3, 500, 7])

    def decoded(*places):
        requests = [
            decoding.Request(texts[at].phonemes, texts[at].bert, (14, 40, 5, 25)[at], decoding.seeded_draws(at, 1025))
            for at in places
        ]
        return [each.tokens.tolist() for each in decoding.decode(network, requests, prompt, decoding.Sampler())]

    together = decoded(0, 1, 2, 3)
    assert together == [decoded(at)[0] for at in range(4)] and len({*map(len, together)}) > 2


def test_the_cache_gives_what_a_whole_pass_does(network):
    task, clip = lit_tasks.VoiceGPT(size="tiny"), example(9, 4)
    task.rebuild(network.shape._asdict())
    task.model.load_state_dict(network.state_dict())
    tokens = task.generate(*clip, top_k=1, repetition_penalty=1, max_tokens=11)
    logits = network(collate([clip._replace(tokens=torch.cat([clip.tokens, tokens]))]))
    assert task.model.training and torch.equal(logits[0, 4:-1, :1024].argmax(1), tokens)
    for wrong in ({"prompt": torch.tensor([1024])}, {"phonemes": torch.tensor([0.5])}, {"bert": torch.zeros(9, 1024)}):
        with pytest.raises(lit_tasks.UserError, match=next(iter(wrong))):
            task.generate(**{"phonemes": clip.phonemes, "prompt": clip.tokens} | wrong)


def test_a_run_learns_and_exports_its_best_and_last_epochs(first_stage):
    scores, saved = metrics(first_stage), checkpoint(first_stage)
    assert scores["val/loss"] < scores["baseline/loss"] and "report.html" in {
        each.name for each in first_stage.iterdir()
    }
    names = {path.name for path in (first_stage / "GPT_weights").iterdir()}
    assert names == {"singer-e6.ckpt", f"singer-e{scores['epoch'] + 1}.ckpt"}
    path = first_stage / "GPT_weights/singer-e6.ckpt"
    ours, theirs = (torch.load(each, weights_only=True) for each in (path, TINY))
    assert list(ours) == list(theirs) and list(ours["weight"]) == list(theirs["weight"]) and ours["info"] == "GPT-e6"
    assert theirs["config"]["model"].keys() - ours["config"]["model"].keys() == {"random_bert"}
    assert not differing(ours["weight"], {key: saved["state_dict"][key].half() for key in ours["weight"]})
    assert str(first_stage.parent).encode() not in path.read_bytes()


def test_a_resumed_run_equals_an_unbroken_one(run, experiment):
    fit = [*FIT_GPT, "--data.root", experiment, "--trainer.max_epochs=3", "--trainer.accumulate_grad_batches=3"]
    fit += ["--model.decay_fraction=0"]
    run(*fit, "--trainer.default_root_dir=whole")
    run(*fit, "--trainer.default_root_dir=broken", "--trainer.max_steps=3")
    run("fit", "--ckpt_path=broken/checkpoints/last.ckpt", "--trainer.max_steps=-1")
    assert checkpoint("whole")["global_step"] == 6  # an epoch's last batch makes an update of its own
    assert not differing(checkpoint("whole")["state_dict"], checkpoint("broken")["state_dict"])


def test_the_originals_files_are_tuned_beside_their_base(run):
    base = shutil.copy(TINY, "s1v3.ckpt")
    run("import", base, "--output=gpt.ckpt")
    run("validate", "--ckpt_path=gpt.ckpt", "--data.root", webui(ROWS), "--output=scores.json")
    run(
        "fit",
        "--config=voice-gpt",
        "--data.root=logs",
        "--model.base",
        base,
        "--trainer.max_epochs=1",
        "--trainer.default_root_dir=run",
    )
    untuned = json.loads(Path("scores.json").read_bytes())
    assert (
        untuned["val/loss"] == untuned["baseline/loss"] == metrics("run")["baseline/loss"] > metrics("run")["val/loss"]
    )
    run("export", "--ckpt_path=gpt.ckpt", "--format=gpt-sovits", "--output=again.ckpt")
    again, theirs = (torch.load(each, weights_only=True) for each in ("again.ckpt", TINY))
    assert again["info"] == "GPT-e2" and not differing(again["weight"], theirs["weight"])
    for taken in ("gpt.ckpt", base, "run/checkpoints/last.ckpt"):
        run("export", "--ckpt_path=gpt.ckpt", "--format=gpt-sovits", "--output", taken, status=1)
    Path(base).unlink()
    said = run("validate", "--ckpt_path=run/checkpoints/best.ckpt")
    assert "base is not at" in said.err and "baseline" not in said.out
    assert "lightning speak" in run("predict", "--ckpt_path=gpt.ckpt", "--input=logs", status=1).err


def test_a_run_that_spoils_its_base_says_so(run, experiment, first_stage):
    fit = [*FIT_GPT, "--data.root", experiment, "--model.base", first_stage / "checkpoints/best.ckpt"]
    fit += ["--model.size=null", "--trainer.max_epochs=1"]
    assert "does not beat the base model" in run(*fit, "--model.lr=1", "--trainer.default_root_dir=run").err
    spoilt, good = ((folder / "report.html").read_text(encoding="utf-8") for folder in (Path("run"), first_stage))
    assert "Speak with the base" in spoilt and "does not beat" not in good and "three likeliest" in good


def test_the_originals_resume_checkpoint_opens_without_unrestricted_pickle(run):
    theirs = torch.load(TINY, weights_only=True)
    options = {"config": theirs["config"], "output_dir": Path("logs")}
    torch.save(
        {"epoch": 4, "pytorch-lightning_version": "2.4", "state_dict": theirs["weight"], "hyper_parameters": options},
        "e.ckpt",
    )
    run("import", "e.ckpt", "--output=gpt.ckpt")
    assert lit_tasks.load("gpt.ckpt").export_name() == "e-e5.ckpt"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file["weight"].update({files._TEXT_KEY: torch.zeros(512, 8)}), "v1"),
        (lambda file: file["weight"].pop("model.bert_proj.bias"), "lacks 1 of"),
        (lambda file: file["config"]["model"].update(head=3), "does not describe"),
        (lambda file: file.update(weight={}), "does not hold a first stage"),
    ],
)
def test_a_wrong_base_is_refused(run, change, message):
    change(content := torch.load(TINY, weights_only=True))
    torch.save(content, "base.ckpt")
    assert (
        message in run("fit", "--config=voice-gpt", "--data.root", webui(ROWS), "--model.base=base.ckpt", status=1).err
    )


def test_what_is_missing_is_named(run, experiment, first_stage):
    fit = ["fit", "--config=voice-gpt", "--data.root"]
    assert "--model.base" in run(*fit, webui(ROWS), status=1).err
    assert "--data.codebook" in run(*fit, experiment, "--model.base", TINY, status=1).err
    other = ["--model.base", first_stage / "GPT_weights/singer-e6.ckpt", "--data.codebook=demo-singer"]
    assert "another codebook" in run(*fit, experiment, *other, status=1).err


def test_each_dropped_clip_is_named(run):
    webui([*ROWS, ("slow.wav", "AH0", "a", range(99)), ("bad.wav", "AH0 AH0", "a", ["x"]), ("old.wav", *ROWS[0][1:])])
    write("logs/5-wav32k/old.wav", "0" * 200_000)
    said = run("fit", "--config=voice-gpt", "--data.root=logs", "--model.base", TINY, status=1).err
    assert "slow.wav is left out" in said and "line 7 needs" in said and "old.wav: it has 20 tokens" in said


def test_mandarin_gets_bert_features_or_stops(tmp_path):
    text = "你好，OK我们走吧。"
    reading, runs = read_aloud(text, "zh"), read_runs(text, "zh")
    ids = [IDS[each] for each in reading.phonemes]
    assert aligned_spans(ids, reading.normalized) == mandarin_spans(runs) and len(mandarin_spans(runs)) == 2
    webui([("zh.wav", " ".join(reading.phonemes), reading.normalized, range(50)), ROWS[0]])

    def loaded(**options):
        data = VoiceTokenDataModule("logs", val_fraction=0, **options)
        data.setup("fit")
        return [each.bert for each in (data.dataset("train")[at] for at in range(2))]

    with pytest.raises(lit_tasks.UserError, match="chinese-roberta-wwm-ext-large"):
        loaded()
    english, mandarin = loaded(bert=write_bert(tmp_path / "bert"))
    assert english is None and torch.equal(mandarin, Bert("bert", "")(mandarin_spans(runs), len(ids)).half())
    Path("logs/3-bert").mkdir()
    torch.save(torch.ones(1024, len(ids)), "logs/3-bert/zh.wav.pt")
    assert loaded()[1].eq(1).all()
    torch.save(torch.ones(1024, 3), "logs/3-bert/zh.wav.pt")
    with pytest.raises(lit_tasks.UserError, match=r"zh\.wav\.pt"):
        loaded()


def test_a_stock_trainer_in_mixed_precision(experiment):
    data = VoiceTokenDataModule(experiment, codebook="demo", repeat_small=False, batch_size=2)
    task = fitted(lit_tasks.VoiceGPT(size="tiny", lr=0.1), data, 3, precision="bf16-mixed")
    assert task.history[-1]["train/loss"] < 0.8 * task.history[0]["train/loss"]


@pytest.mark.slow
def test_two_devices_equal_one_with_their_batches_together(run, experiment):
    fit = [
        *FIT_GPT,
        "--data.root",
        experiment,
        "--trainer.max_epochs=2",
        "--model.dropout=0",
        "--data.val_fraction=0.25",
    ]
    run(*fit, "--data.batch_size=4", "--trainer.default_root_dir=one")
    ranks.command(*fit, "--trainer.devices=2", "--trainer.default_root_dir=two")
    assert metrics("two") == pytest.approx(metrics("one"), rel=1e-3)
