"""What a compressed recording costs. The peer is our own code on the easier input, so a ratio of 1 is the best."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.codec_cases import FILE_RATE, code_file, fit_small_codec, write_noise
from benchmarks.harness import Case, Clock

_SEGMENTS = 50


def cases() -> Iterator[Case]:
    end, start = (partial(_read_segments, first_second) for first_second in (3600 - _SEGMENTS - 1, 1))
    yield Case("mp3-segments", "the same from its start", end, start, 0.5, _write_hour, rounds=9, on_request=True)
    mp3, wav = (partial(_encode, name) for name in ("minute.mp3", "minute.wav"))
    yield Case("mp3-encode", "the same on a WAV", mp3, wav, 0.77, _write_twins, rounds=9, on_request=True)


def _write_hour(folder: Path) -> None:
    from lit_tasks.media.audio import inspect_audio

    write_noise(folder / "hour.mp3", 3600)
    inspect_audio(folder / "hour.mp3")  # as the check before training does


def _read_segments(first_second: int, clock: Clock) -> None:
    from lit_tasks.media.audio import read_segment

    for _ in clock:
        for second in range(first_second, first_second + _SEGMENTS):
            read_segment(clock.folder / "hour.mp3", 24000, second * FILE_RATE, FILE_RATE)


def _write_twins(folder: Path) -> None:
    import soundfile

    fit_small_codec(folder)
    write_noise(folder / "minute.mp3", 60)
    soundfile.write(folder / "minute.wav", *soundfile.read(folder / "minute.mp3"))


def _encode(name: str, clock: Clock) -> None:
    for turn in clock:
        code_file("encode", name, f"{name}-{turn}.ltc", clock.folder, clock.device)
