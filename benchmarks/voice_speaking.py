"""Train small models of both stages on three minutes of one speaker, and let Whisper judge what they say.

    python -m benchmarks.voice_speaking --work FOLDER

It needs Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-g722. Run again, it skips the finished stages.
"""

import argparse
import csv
import re
from pathlib import Path

import torch
from torchaudio.functional import edit_distance

from benchmarks.voice_learning import ENCODER, run
from datamodules.voice.whisper import Whisper
from tests.voice.asterisk import write_prompts

_SECONDS, _SENTENCES = 170, 6
_SECOND = "--config=voice-small --model.mode=all --model.lr_decay=0.93 --trainer.max_epochs=24"
_FIRST = (
    "--config=voice-gpt --model.size=small --model.dropout=0 --model.lr=0.03 --model.decay_fraction=0.5 "
    "--data.batch_size=4 --trainer.accumulate_grad_batches=1 --trainer.max_epochs=48"
)


def _fit(folder: Path, *options: object) -> Path:
    if not (folder / "report.html").exists():
        shared = ["--data.repeat_small=false", "--trainer.check_val_every_n_epoch=12"]
        run("fit", *options, *shared, "--data.root", folder.with_name("allison"), "--trainer.default_root_dir", folder)
    return folder / "checkpoints/last.ckpt"


def _split(folder: Path, name: str) -> set[str]:
    with (folder / "split.csv").open(encoding="utf-8", newline="") as file:
        return {row["clip"] for row in csv.DictReader(file) if row["split"] == name}


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9']+", text.lower())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="where the experiment folder and the runs go")
    work = parser.parse_args().work
    prompts = work / "prompts/clips.list"
    if not (work / "allison/2-name2text.txt").exists():
        listed = prompts if prompts.exists() else write_prompts(prompts.parent, _SECONDS)
        run("prepare", listed, "--output", work / "allison", "--encoder", ENCODER)
    voice = _fit(work / "s2", *_SECOND.split())
    gpt = _fit(work / "s1", *_FIRST.split(), "--data.codebook", voice)

    texts = {line.split("|")[0]: line.split("|")[3] for line in prompts.read_text(encoding="utf-8").splitlines()}
    seen = sorted(_split(work / "s1", "train") & _split(work / "s2", "train"))
    groups = {"trained on": seen[:: len(seen) // _SENTENCES], "unseen": sorted(_split(work / "s1", "val"))}
    whisper = Whisper("openai/whisper-base", torch.device("cpu"))
    for group, names in (groups | {"converted from their recordings": groups["trained on"]}).items():
        errors = words = 0
        for name in names[:_SENTENCES]:
            output = work / group.split()[0] / name
            if group in groups:
                run("speak", "--ckpt_path", voice, "--gpt", gpt, "--text", texts[name], "--output", output)
            else:  # the second stage alone, which bounds what any first stage can do
                source = ["--input", prompts.with_name(name), "--data.text", texts[name]]
                run("predict", "--ckpt_path", voice, *source, "--output", output)
            heard, meant = whisper(output, "en"), _words(texts[name])
            errors, words = errors + edit_distance(meant, _words(heard)), words + len(meant)
            print(f"{texts[name]!r} was heard as {heard!r}", flush=True)
        print(f"Sentences {group}: {errors} errors in {words} words, {errors / words:.0%}", flush=True)


if __name__ == "__main__":
    main()
