"""The English prompts of Debian's asterisk-core-sounds-en-g722, as WAV: python -m tests.asterisk FOLDER"""

import sys
from pathlib import Path

import av
import numpy as np
import soundfile

SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")


def convert(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    with av.open(source, format="g722") as container:
        soundfile.write(target, np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)]), 16_000)
    return target


def write_split(folder):
    """Hold every twentieth file out."""
    sources = sorted(SOUNDS.rglob("*.g722"))
    assert sources, "install Debian's asterisk-core-sounds-en-g722"
    for number, source in enumerate(sources):
        convert(source, folder / ("train" if number % 20 else "val") / source.relative_to(SOUNDS).with_suffix(".wav"))
    return folder


if __name__ == "__main__":
    write_split(Path(sys.argv[1]))
