"""Debian's Asterisk prompts as a list of clips: python -m tests.voice.asterisk FOLDER [MOST_SECONDS]"""

import gzip
import sys
from pathlib import Path

from tests.asterisk import SOUNDS, convert

TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
_BYTES_A_SECOND = 8000


def write_prompts(folder, most_seconds=float("inf")):
    """Take the spoken prompts of 1.5 to 8 s, in the order of their names."""
    folder.mkdir(parents=True)
    lines, total = [], 0
    for line in gzip.decompress(TRANSCRIPTS.read_bytes()).decode("latin-1").splitlines():
        name, _, text = line.partition(": ")
        source = SOUNDS / f"{name}.g722"
        seconds = source.stat().st_size / _BYTES_A_SECOND if source.is_file() else 0
        if 1.5 <= seconds <= 8 and not set("[(<") & set(text) and (total := total + seconds) <= most_seconds:
            path = convert(source, folder / f"{name.replace('/', '-')}.wav")
            lines.append(f"{path.name}|allison|en|{text}\n")
    (folder / "clips.list").write_text("".join(lines), encoding="utf-8")
    return folder / "clips.list"


if __name__ == "__main__":
    print(write_prompts(Path(sys.argv[1]), *map(float, sys.argv[2:])))
