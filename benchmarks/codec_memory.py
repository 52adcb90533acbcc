"""Compare the peak memory of coding a one-hour file and a six-minute one, each in a process of its own (not Windows).

    python -m benchmarks.codec_memory [--config codec]

The codec is a recipe after one step. A small one is the stricter test, since its weights hide less of any growth.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

_RATE = 44100


def _peak_megabytes(*arguments: object) -> float:
    process = subprocess.Popen([sys.executable, "-m", "cli", *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed.")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _write_noise(path: Path, minutes: int) -> None:
    random = np.random.default_rng(0)
    with soundfile.SoundFile(path, "w", _RATE, 2) as file:
        for _ in range(minutes * 60):
            file.write(random.normal(0, 0.1, (_RATE, 2)))


def _young_codec(recipe: str, run: Path) -> Path:
    data = ["--data.demo", True, "--data.batch_size", 2, "--data.val_segments", 1]
    _peak_megabytes("fit", "--config", recipe, *data, "--trainer.max_steps", 1, "--trainer.default_root_dir", run)
    return run / "checkpoints/best.ckpt"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="codec-small")
    recipe = parser.parse_args().config
    peaks: dict[str, list[float]] = {"encode": [], "decode": []}
    with tempfile.TemporaryDirectory() as folder:
        model = ["--ckpt_path", _young_codec(recipe, Path(folder, "run"))]
        source, codes, heard = (Path(folder, name) for name in ("source.wav", "codes.ltc", "heard.wav"))
        for minutes in (6, 60):
            _write_noise(source, minutes)
            peaks["encode"].append(_peak_megabytes("encode", *model, "--input", source, "--output", codes))
            peaks["decode"].append(_peak_megabytes("decode", *model, "--input", codes, "--output", heard))
            assert soundfile.info(heard).frames == minutes * 60 * _RATE
    for verb, (short, long) in peaks.items():
        print(f"{verb}: {short:.0f} MB for six minutes, {long:.0f} MB for an hour, ratio {long / short:.2f}")


if __name__ == "__main__":
    main()
