"""Recordings that have been found and checked."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from datamodules.checking import check_files
from datamodules.findings import Findings
from lit_tasks.media.audio import AudioInfo, inspect_audio


@dataclass(frozen=True, slots=True)
class Clip:
    """The samples of a file from `start` to `stop`, counted at its own rate. `name` is how messages call it."""

    path: Path
    name: str
    info: AudioInfo
    start: int
    stop: int

    @property
    def seconds(self) -> float:
        return (self.stop - self.start) / self.info.rate


def readable_clips(named: Iterable[tuple[Path, str]], source: Path, findings: Findings) -> list[Clip]:
    """Return a clip for each (path, name) that decodes to its end, and report the rest as faults."""
    named = list(named)
    results = check_files([str(path) for path, _ in named], inspect_audio, source, "recording")
    clips = []
    for (path, name), result in zip(named, results, strict=True):
        if isinstance(result, str):
            findings.fault(f"{name} {result}")
            continue
        info = AudioInfo(*result)
        clips.append(clip := Clip(path, name, info, 0, info.frames))
        if info.cut_short:
            findings.warn(f"{name} is shorter than its header says. The {clip.seconds:.2f} s that it holds are used.")
    return clips
