"""The published Mimi: tokenising a corpus, and the memory for a long file. They download kyutai/mimi."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.codec_cases import write_noise
from benchmarks.harness import Case, Clock

_NAME, _RATE, _CODEBOOKS, _KBPS = "kyutai/mimi", 24000, 8, 1.1
_CLIPS = 200


def cases() -> Iterator[Case]:
    peer = "a loop over MimiModel.encode"
    # The results are sums of codes, which a few near ties move.
    yield Case("mimi-tokenise", peer, _our_corpus, _their_loop, 1.2, _write_clips, rounds=1, warm_up=0, tolerance=1e-3)
    for verb in ("encode", "decode"):
        hour, tenth = (partial(_code_a_file, verb, minutes) for minutes in (60, 6))
        once: dict[str, Any] = {"rounds": 1, "warm_up": 0, "by_memory": True, "on_request": True}
        yield Case(f"mimi-{verb}-hour", "the same on six minutes", hour, tenth, 0.8, partial(_write_long, verb), **once)


def _import(folder: Path) -> None:
    import cli

    cli.main(["import", _NAME, f"--output={folder / 'mimi.ckpt'}"])


def _write_clips(folder: Path) -> None:
    import numpy as np
    import soundfile

    _import(folder)
    (folder / "clips").mkdir()
    random = np.random.default_rng(0)
    for number in range(_CLIPS):
        samples = random.normal(0, 0.1, random.integers(_RATE, 8 * _RATE))
        soundfile.write(folder / f"clips/{number:03}.wav", samples, _RATE)


def _note_results(folder: Path, clock: Clock) -> None:
    import numpy as np

    codes = np.concatenate([np.load(path) for path in sorted(folder.glob("*.npy"))], 1)
    clock.results.update(frames=codes.shape[1], total=float(codes.sum(dtype=np.int64)))


def _our_corpus(clock: Clock) -> None:
    import lit_tasks

    codec = lit_tasks.load(clock.folder / "mimi.ckpt").to(clock.device)
    for turn in clock:
        codec.encode_files(clock.folder / "clips", clock.folder / f"ours-{turn}", _KBPS, "npy")
    _note_results(clock.folder / "ours-0", clock)


def _their_loop(clock: Clock) -> None:
    import numpy as np
    import soundfile
    import torch
    from transformers import MimiModel

    model, output = MimiModel.from_pretrained(_NAME).to(clock.device).eval(), clock.folder / "theirs"
    output.mkdir()
    with torch.inference_mode():
        for _ in clock:
            for path in sorted((clock.folder / "clips").iterdir()):
                audio = torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None, None].to(clock.device)
                codes = model.encode(audio, num_quantizers=_CODEBOOKS).audio_codes
                np.save(output / f"{path.stem}.npy", codes[0].short().cpu().numpy())
    _note_results(output, clock)


def _write_long(verb: str, folder: Path) -> None:
    import numpy as np

    _import(folder)
    for minutes in (60, 6):
        if verb == "encode":
            write_noise(folder / f"{minutes}.wav", minutes * 60)
        else:
            np.save(
                folder / f"{minutes}.npy", np.random.default_rng(0).integers(2048, size=(_CODEBOOKS, minutes * 750))
            )


def _code_a_file(verb: str, minutes: int, clock: Clock) -> None:
    import lit_tasks

    codec, source = lit_tasks.load(clock.folder / "mimi.ckpt").to(clock.device), clock.folder / str(minutes)
    for _ in clock:
        if verb == "encode":
            codec.encode_files(source.with_suffix(".wav"), source.with_suffix(".ltc"))
        else:
            codec.decode_files(source.with_suffix(".npy"), source.with_suffix(".wav"))
