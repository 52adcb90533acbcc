"""Make an experiment folder, as GPT-SoVITS lays it out, from recordings and their transcripts."""

import os
import re
import wave
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from datamodules.checking import check_files
from datamodules.findings import Findings
from datamodules.voice.buckets import length_fault
from datamodules.voice.layout import Layout
from datamodules.voice.lists import Entry, Finder
from lit_tasks.console import progress, say
from lit_tasks.device import trying_device
from lit_tasks.errors import UnreadableFile, UserError, listed
from lit_tasks.files import PathLike, csv_text, read_text, remove_unfinished, replacing, write_text
from lit_tasks.media.audio import AudioInfo, inspect_audio, length_at, read_audio
from lit_tasks.media.files import readable_name
from lit_tasks.voice.encoder import DEFAULT_ENCODER, SpeechEncoder, encoder_input, is_same_encoder, stored_pcm
from lit_tasks.voice.text import read_aloud, require_language
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.versions import STORED_HOP, STORED_RATE

_HIGHEST_PEAK = 2.2
_MOST_PRINTED = 50


@dataclass
class _Job:
    entry: Entry
    info: AudioInfo
    reading: Reading
    name: str = ""


def prepare_voice(
    sources: PathLike | Sequence[PathLike],
    output: PathLike,
    encoder: PathLike | None = None,
    *,
    language: str = "en",
    encoding: str | None = None,
    audio_folder: PathLike | None = None,
    device: str | None = None,
) -> Path:
    """Prepare the clips that are new or have changed, name each that is dropped, and return the folder.

    Args:
        sources: GPT-SoVITS lists, LJSpeech tables, or folders of recordings with .txt files beside them.
        output: The experiment folder.
        encoder: A speech encoder's hub name or folder; by default the folder's own, or chinese-hubert-base.
        language: That of transcripts which do not name their own: en, zh, yue, ja or ko.
        encoding: That of text files which are not Unicode.
        audio_folder: Where the recordings of a list are, whatever its paths say.
        device: Where the encoder runs; by default on CUDA if there is one.
    """
    layout = Layout(Path(output).expanduser())
    before = _claim(layout)
    paths = [Path(each).expanduser() for each in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    finder = Finder(language, encoding, None if audio_folder is None else Path(audio_folder).expanduser())
    entries = [entry for path in paths for entry in finder.entries(path, layout.root)]
    jobs = _check(entries, paths[0])
    if not jobs:
        raise UserError(f"No clip can be prepared from {listed(map(str, paths))}.{_dropped_lines(entries)}")
    _name(jobs, layout)

    model = SpeechEncoder(str(encoder or (before["name"] if before else DEFAULT_ENCODER)), _device(device))
    if before is not None and not is_same_encoder(before, model.identity):
        raise UserError(f"{layout.root} was prepared with another encoder, {before['name']}. Choose another --output.")
    layout.note_encoder(model.identity)
    for folder in (layout.root, layout.audio, layout.speech, layout.record.parent):
        remove_unfinished(folder)
    due = [job for job in jobs if not _is_current(job, layout)]
    for job in progress(due, "Preparing", len(due), "clip"):
        job.entry.fault = _make(job, layout, model)
    done = [job for job in jobs if job.entry.fault is None]
    _write_tables(layout, entries, done)
    fresh, seconds = sum(job.entry.fault is None for job in due), sum(job.info.frames / job.info.rate for job in done)
    say(f"{layout.root} has {len(done)} clips ({seconds:.0f} s), of which {fresh} are new.{_dropped_lines(entries)}")
    if not done:
        raise UserError(f"No clip could be prepared; {layout.dropped} says why.")
    return layout.root


def _claim(layout: Layout) -> dict[str, str] | None:
    if layout.root.is_file():
        raise UserError(f"--output {layout.root} is a file, and it must be a folder.")
    encoder = layout.encoder()
    if encoder is None and any(path.exists() for path in (layout.table, layout.audio, layout.speech, layout.dropped)):
        raise UserError(
            f"{layout.root} was prepared by another program. Train on it as it is, or choose another --output."
        )
    return encoder


def _device(name: str | None) -> torch.device:
    with trying_device(name) as device:
        return torch.empty(0, device=device).device


def _check(entries: list[Entry], source: Path) -> list[_Job]:
    """Give each entry that cannot be used its fault, before the slow work starts."""
    usable = [entry for entry in entries if entry.fault is None]
    for language in {entry.language for entry in usable}:
        require_language(language)
    outcomes = check_files([str(entry.path) for entry in usable], inspect_audio, source.absolute(), "recording")
    findings, jobs = Findings(), []
    first_use: dict[Path, str] = {}
    for entry, outcome in zip(usable, outcomes, strict=True):
        name = readable_name(entry.path.name)
        if isinstance(outcome, str):
            entry.fault = f"{name} {outcome}"
        elif fault := _audio_fault(info := AudioInfo(*outcome)):
            entry.fault = f"{name} {fault}"
        elif entry.text is None:
            entry.fault = f"there is no {readable_name(entry.path.stem)}.txt beside it"
        elif entry.path.resolve() in first_use:
            entry.fault = f"{name} is listed already, in {first_use[entry.path.resolve()]}"
        else:
            try:
                jobs.append(job := _Job(entry, info, read_aloud(entry.text, entry.language)))
            except UserError as error:
                entry.fault = str(error)
                continue
            first_use[entry.path.resolve()] = entry.where
            for warning in [*job.reading.warnings, *[f"{name} is shorter than its header says"] * info.cut_short]:
                findings.warn(f"{entry.where}: {warning}.")
    if len(speakers := sorted({job.entry.speaker for job in jobs} - {""})) > 1:
        findings.warn(f"the speakers {listed(speakers, 4)} are all taken as one voice.")
    return jobs


def _audio_fault(info: AudioInfo) -> str | None:
    if info.peak == 0:
        return "is silent"
    if info.peak > _HIGHEST_PEAK:
        return f"peaks at {info.peak:.3g} times full scale, and the limit is {_HIGHEST_PEAK}"
    return length_fault(length_at(info.frames, info.rate, STORED_RATE) // STORED_HOP)


def _name(jobs: list[_Job], layout: Layout) -> None:
    """Name clips after their files, as the original does, and tell equal names apart by content."""
    for job in jobs:
        job.name = re.sub(r"[\s\\]", lambda match: " " if match[0] == " " else "_", readable_name(job.entry.path.name))
    counts, taken = Counter(job.name.casefold() for job in jobs), Counter[str]()
    for job in jobs:
        if counts[job.name.casefold()] > 1 or len(os.fsencode(job.name)) > 200:
            name = Path(job.name)
            stem = f"{name.stem[:50]}-{job.info.digest[:8]}"
            taken[stem.casefold()] += 1
            job.name = stem + (f"-{count}" if (count := taken[stem.casefold()]) > 1 else "") + name.suffix
        if (layout.audio / job.name).resolve() == job.entry.path.resolve():
            raise UserError(f"{job.entry.where}: {job.entry.path} would be replaced. Choose another --output.")


def _is_current(job: _Job, layout: Layout) -> bool:
    stamp = layout.stamp_of(job.name)
    made = all(path.is_file() for path in (stamp, layout.audio / job.name, layout.speech_of(job.name)))
    return made and stamp.read_bytes() == job.info.digest.encode()


def _make(job: _Job, layout: Layout, encoder: SpeechEncoder) -> str | None:
    try:
        samples = read_audio(job.entry.path, STORED_RATE)
    except UnreadableFile as error:
        return str(error)
    speech = encoder(encoder_input(samples)).cpu()
    if not speech.isfinite().all():
        return "the encoder's output for it is not finite"
    # Removed first, so that an interruption cannot leave new audio beside old features.
    layout.stamp_of(job.name).unlink(missing_ok=True)
    layout.speech_of(job.name).unlink(missing_ok=True)
    _write_plain_wav(layout.audio / job.name, stored_pcm(samples))
    with replacing(layout.speech_of(job.name)) as file:
        torch.save(speech[None].contiguous(), file)
    write_text(layout.stamp_of(job.name), job.info.digest)
    return None


def _write_plain_wav(path: Path, pcm: np.ndarray) -> None:
    """The original takes a clip's length from its file's size, so the header holds nothing more than it must."""
    with replacing(path) as file, wave.open(file, "wb") as writer:
        writer.setparams((1, 2, STORED_RATE, len(pcm), "NONE", ""))
        writer.writeframes(pcm.tobytes())


def _write_tables(layout: Layout, entries: list[Entry], jobs: list[_Job]) -> None:
    dropped = [(entry.where, entry.fault) for entry in entries if entry.fault]
    write_text(layout.dropped, csv_text([("clip", "reason"), *dropped]))
    if not jobs:
        return
    earlier = read_text(layout.table, "table", 1000).split("\n") if layout.table.is_file() else []
    if gone := sorted({line.partition("\t")[0] for line in earlier if line} - {job.name for job in jobs}):
        say(f"No longer among the sources, so left out of training: {listed(gone, 5)}. Their files stay.")
    rows = (
        (job.name, " ".join(job.reading.phonemes), job.reading.per_character, job.reading.normalized) for job in jobs
    )
    write_text(layout.table, "".join("\t".join(map(str, row)) + "\n" for row in rows))


def _dropped_lines(entries: list[Entry]) -> str:
    lines = [f"\n  {entry.where}: {entry.fault}" for entry in entries if entry.fault]
    more = f"\n  and {len(lines) - _MOST_PRINTED} more" if len(lines) > _MOST_PRINTED else ""
    return f" Dropped {len(lines)}:{''.join(lines[:_MOST_PRINTED])}{more}" if lines else ""
