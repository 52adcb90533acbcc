"""Train small models of both stages on eleven minutes of one speaker, and let Whisper judge what they say.

    python -m benchmarks.voice_speaking --work FOLDER

It needs Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-g722. Run again, it skips the finished stages.
"""

import argparse
import csv
import re
from pathlib import Path

import numpy as np
import soundfile
import torch
from torchaudio.functional import edit_distance
from transformers import AutoModel

from benchmarks.voice_learning import ENCODER, run
from datamodules.voice.whisper import Whisper
from lit_tasks.voice.text import read_aloud
from tests.voice.asterisk import write_prompts

_SENTENCES = 24
# A speech recogniser's last layers keep little but the letters.
_ENCODER_LAYERS = 6
# What `speak` puts after its reference.
_PAUSE_SECONDS = 0.6
_SECOND = (
    "--config=voice-small --model.mode=all --model.lr=0.0007 --model.lr_decay=0.96 --data.batch_frames=600 "
    "--trainer.max_epochs=48 --trainer.check_val_every_n_epoch=4"
)
_FIRST = (
    "--config=voice-gpt --model.size=small --model.dropout=0 --model.lr=0.03 --model.decay_fraction=0.5 "
    "--data.batch_size=4 --data.val_fraction=0 --trainer.accumulate_grad_batches=1 --trainer.max_epochs=80"
)
_GREEDY = "--split=cut0 --top_k=1 --repetition_penalty=1"


def _prepare(clips: Path, folder: Path) -> Path:
    if not (encoder := folder.with_name("encoder")).exists():
        AutoModel.from_pretrained(ENCODER, num_hidden_layers=_ENCODER_LAYERS).save_pretrained(encoder)
    run("prepare", clips, "--output", folder, "--encoder", encoder)
    return folder


def _fit(folder: Path, experiment: Path, *options: object) -> Path:
    if not (folder / "report.html").exists():
        shared = ["--data.repeat_small=false", "--data.root", experiment, "--trainer.default_root_dir", folder]
        run("fit", *options, *shared)
    return folder / "checkpoints/last.ckpt"


def _split(folder: Path, name: str) -> list[str]:
    with (folder / "split.csv").open(encoding="utf-8", newline="") as file:
        return sorted(row["clip"] for row in csv.DictReader(file) if row["split"] == name)


def _after(reference: Path, texts: dict[str, str], folder: Path) -> Path:
    """Put the reference before each clip. So small a first stage cannot learn to continue any other."""
    folder.mkdir(exist_ok=True)
    start, rate = soundfile.read(reference)
    for name, text in texts.items():
        parts = start, np.zeros(round(_PAUSE_SECONDS * rate)), soundfile.read(reference.with_name(name))[0]
        soundfile.write(folder / name, np.concatenate(parts), rate)
        (folder / name).with_suffix(".txt").write_text(f"{texts[reference.name]} {text}", encoding="utf-8")
    return folder


def _words(text: str) -> list[str]:
    """Numbers are spelled out."""
    return re.findall(r"[a-z']+", read_aloud(text, "en").normalized.lower()) if re.search(r"[A-Za-z0-9]", text) else []


def _judge(whisper: Whisper, title: str, texts: dict[Path, str]) -> None:
    errors = words = exact = 0
    for path, text in texts.items():
        wrong = edit_distance(_words(text), _words(heard := whisper(path, "en")))
        errors, words, exact = errors + wrong, words + len(_words(text)), exact + (not wrong)
        print(f"{text!r} was heard as {heard!r}")
    print(f"{title}: {errors} errors in {words} words, {errors / words:.0%}; {exact} of {len(texts)} sentences exact")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="where the experiment folders and the runs go")
    work = parser.parse_args().work
    prompts = work / "prompts"
    if not prompts.exists():
        write_prompts(prompts)
    lines = (prompts / "clips.list").read_text(encoding="utf-8").splitlines()
    texts = {line.split("|")[0]: line.split("|")[3] for line in lines}
    voice = _fit(work / "s2", _prepare(prompts / "clips.list", work / "allison"), *_SECOND.split())

    seen, unseen = _split(work / "s2", "train"), _split(work / "s2", "val")
    lengths = {name: soundfile.info(prompts / name).duration for name in seen if texts[name].endswith(".")}
    reference = prompts / min((name for name in lengths if lengths[name] >= 3), key=lengths.__getitem__)
    joined = _prepare(_after(reference, {name: texts[name] for name in seen}, work / "joined"), work / "continued")
    gpt = _fit(work / "s1", joined, *_FIRST.split(), "--data.codebook", voice)

    whisper = Whisper("openai/whisper-base", torch.device("cpu"))
    speak = ["speak", "--ckpt_path", voice, "--gpt", gpt, *_GREEDY.split()]
    speak += ["--reference", reference, "--reference_text", texts[reference.name]]
    for group, names in {"seen": seen[:: len(seen) // _SENTENCES][:_SENTENCES], "unseen": unseen}.items():
        spoken, converted = work / f"{group}-spoken", work / f"{group}-converted"
        for name in names:
            run(*speak, "--text", texts[name], "--output", spoken / name)
            source = ["--input", prompts / name, "--data.text", texts[name]]
            run("predict", "--ckpt_path", voice, *source, "--output", converted / name)
        for title, folder in {"recorded": prompts, "converted": converted, "spoken": spoken}.items():
            _judge(whisper, f"Sentences {group}, {title}", {folder / name: texts[name] for name in names})


if __name__ == "__main__":
    main()
