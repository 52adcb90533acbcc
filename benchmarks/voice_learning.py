"""Train voice-small on one speaker, adapt it to another with LoRA, and compare it with its base on held-out clips.

    python -m benchmarks.voice_learning --ljspeech ljspeech --work FOLDER

It needs Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-g722. Run again, it goes on where it stopped.
"""

import argparse
import json
import sys
from pathlib import Path

import cli
from tests.voice.asterisk import write_prompts
from tests.voice.helpers import CHECK_FROZEN

ENCODER = "facebook/wav2vec2-base-960h"


def run(*arguments: object) -> None:
    if status := cli.main(list(map(str, arguments))):
        sys.exit(status)


def fit(folder: Path, *options: object) -> Path:
    last = folder / "checkpoints/last.ckpt"
    start = ["--ckpt_path", last] if last.exists() else ["--config=voice-small", "--trainer.default_root_dir", folder]
    run("fit", *start, *options)
    return last.with_name("best.ckpt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ljspeech", type=Path, required=True, help="a folder with metadata.csv and its clips")
    parser.add_argument("--work", type=Path, required=True, help="where the experiment folders and the runs go")
    args = parser.parse_args()
    work, prompts = args.work, args.work / "prompts/clips.list"
    if not prompts.exists():
        write_prompts(prompts.parent)
    run("prepare", prompts, "--output", work / "allison", "--encoder", ENCODER)
    run("prepare", args.ljspeech / "metadata.csv", "--output", work / "lj", "--encoder", ENCODER)
    base = fit(work / "base", "--data.root", work / "allison", "--model.mode=all")
    tuned = fit(work / "tuned", "--data.root", work / "lj", "--model.base", base, CHECK_FROZEN)
    run("validate", "--ckpt_path", tuned, "--model.val_samples=64", "--output", work / "scores.json")

    scores = json.loads((work / "scores.json").read_bytes())
    for name in ("loss", "mel_distance"):
        print(f"{name} is {1 - scores[f'val/{name}'] / scores[f'baseline/{name}']:.1%} lower than the base's")


if __name__ == "__main__":
    main()
