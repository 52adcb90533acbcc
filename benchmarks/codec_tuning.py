"""Where does tuning Mimi help? Runs `codec-mimi` on versions of one speaker's clips, and scores the last four.

python -m benchmarks.codec_tuning LJSPEECH_FOLDER [CASE ...]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import soxr

import cli
from lit_tasks.checkpoint import own_entry, read_checkpoint

CASES = ("clean", "adversarial", "quiet", "telephone", "noisy")
_HELD_OUT = 4
_METRICS = ("mel_distance_in_band", "stoi", "pesq")


def write_clips(source: Path, folder: Path, case: str) -> None:
    files, random = sorted(source.glob("*.flac")), np.random.default_rng(0)
    for file in files:
        (audio, rate), encoding = soundfile.read(file), "FLOAT"
        if case == "quiet":
            audio *= 10 ** (-30 / 20)
        elif case == "telephone":
            audio, rate, encoding = soxr.resample(audio, rate, 8000), 8000, "ULAW"
        elif case == "noisy":
            audio += random.normal(0, audio.std() * 10 ** (-10 / 20), len(audio))
        target = folder / ("val" if file in files[-_HELD_OUT:] else "train") / f"{file.stem}.wav"
        target.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(target, audio, rate, encoding)


def tune(source: Path, case: str) -> str:
    """Return a row of the last validation's scores, each after the starting model's."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_clips(source, folder / "clips", case)
        flags = [f"--data.root={folder / 'clips'}", f"--trainer.default_root_dir={folder / 'run'}", "--model.pesq=true"]
        flags += ["--model.discriminator_start=1"] * (case == "adversarial")
        if cli.main(["fit", "--config=codec-mimi", "--seed_everything=0", "--data.epoch_size=400", *flags]):
            raise SystemExit(1)
        start = json.loads((folder / "run/metrics.json").read_text(encoding="utf-8"))
        last = own_entry(read_checkpoint(folder / "run/checkpoints/last.ckpt"))["history"][-1]
    return " | ".join([case, *(f"{start[f'baseline/{name}']:.3f}, {last[f'val/{name}']:.3f}" for name in _METRICS)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"{', '.join(unknown)}: the cases are {', '.join(CASES)}")
    print(" | ".join(["case", *_METRICS]))
    for chosen in args.cases:
        print(tune(args.clips, chosen), flush=True)
