"""What `lightning speak` does with its files."""

import contextlib
from pathlib import Path
from typing import Any

from lit_tasks.checkpoint import constructor_options, own_entry
from lit_tasks.cli import saved
from lit_tasks.device import trying_device
from lit_tasks.errors import UserError
from lit_tasks.files import read_text
from lit_tasks.media.wav import check_wav_targets, write_wav
from lit_tasks.voice.base import BUILT_IN
from lit_tasks.voice.module import VoiceLoRA
from lit_tasks.voice.pretrained import find_pretrained
from lit_tasks.voice.versions import VERSIONS
from lit_tasks.weights import read_tensors


def speak_to_file(
    ckpt_path: Path,
    output: Path,
    trust_code: bool,
    text: str | None = None,
    input: Path | None = None,
    encoding: str | None = None,
    base: Path | None = None,
    device: str | None = None,
    **options: Any,
) -> Path:
    """Write each piece as it is ready, so that a book takes no more memory than a sentence."""
    if output.is_dir():
        raise UserError(f"--output {output} is a folder. Name a .wav file.")
    check_wav_targets(output, [output], [ckpt_path, input, options.get("reference")])
    if input is not None:
        text = read_text(input, "text", encoding=encoding, option="--encoding")
    with contextlib.ExitStack() as cleanup:
        voice = saved.open_module(ckpt_path, trust_code, cleanup, base or _moved_base(ckpt_path, options.get("gpt")))
        if not isinstance(voice, VoiceLoRA):
            kind = "LightningModule" if voice is None else type(voice).__name__
            raise UserError(f"{ckpt_path} holds a {kind}, not a voice. A first stage is given as --gpt.")
        with trying_device(device) as chosen:
            voice.to(chosen)
        sounds, rate = voice._narrate(text or "", **options)
        write_wav(output, (sound.numpy() for sound in sounds), rate)
    return output


def _moved_base(checkpoint: Path, gpt: Path | None) -> Path | None:
    """On another machine, the base is not where it was, but may be beside the first stage."""
    found = {name: find_pretrained(each.base_file, gpt and gpt.absolute()) for name, each in VERSIONS.items()}
    if not any(found.values()):
        return None
    content = read_tensors(checkpoint)
    blueprint, base = own_entry(content, str(checkpoint))["blueprint"], constructor_options(content).get("base")
    return (
        found[blueprint["version"]]
        if blueprint.get("base") and base not in BUILT_IN and not Path(base or "").is_file()
        else None
    )
