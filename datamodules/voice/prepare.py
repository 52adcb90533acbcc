"""Make an experiment folder, as GPT-SoVITS lays it out, from recordings and their transcripts."""

import contextlib
import functools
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
from datamodules.voice import quality
from datamodules.voice.buckets import LONGEST, frames_of, length_fault
from datamodules.voice.layout import Layout
from datamodules.voice.lists import Entry, Finder
from datamodules.voice.transcribing import Transcriber
from datamodules.voice.whisper import Whisper
from lit_tasks.console import progress, say
from lit_tasks.device import trying_device
from lit_tasks.errors import UnreadableFile, UserError, listed
from lit_tasks.files import PathLike, csv_text, read_text, remove_unfinished, replacing, write_text
from lit_tasks.media.audio import AudioInfo, inspect_audio, read_audio
from lit_tasks.media.files import readable_name
from lit_tasks.voice.encoder import DEFAULT_ENCODER, SpeechEncoder, encoder_input, is_same_encoder, stored_pcm
from lit_tasks.voice.text import read_aloud, require_language
from lit_tasks.voice.text.pronunciations import Pronunciations, read_pronunciations
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.versions import STORED_RATE

_HIGHEST_PEAK = 2.2
_MOST_PRINTED = 50
_MOST_FLAWS_PRINTED = 10
# Whisper's own mistakes stay below this share of characters, and another clip's text is far above it.
_DISAGREES = 0.2
_TRANSCRIBE = "--transcribe openai/whisper-base"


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
    transcribe: PathLike | None = None,
    language: str | None = None,
    pronunciations: PathLike | None = None,
    encoding: str | None = None,
    audio_folder: PathLike | None = None,
    device: str | None = None,
) -> Path:
    """Prepare the clips that are new or have changed, name each that is dropped, and return the folder.

    Args:
        sources: GPT-SoVITS lists, LJSpeech tables, recordings or folders of them, with any .txt files beside them.
        output: The experiment folder.
        encoder: A speech encoder's hub name or folder; by default the folder's own, or chinese-hubert-base.
        transcribe: A Whisper model's hub name or folder. Long or untranscribed recordings are then cut and
            transcribed into the folder's clips.list, and given transcripts are checked.
        language: That of sources which name none: en, zh, yue, ja or ko. By default English, or what Whisper hears.
        pronunciations: A file of words, each with how it is said.
        encoding: That of text files which are not Unicode.
        audio_folder: Where the recordings of a list are, whatever its paths say.
        device: Where the models run; by default on CUDA if there is one.
    """
    layout = Layout(Path(output).expanduser())
    before, words = _claim(layout), read_pronunciations(pronunciations)
    paths = [Path(each).expanduser() for each in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    recordings = None if audio_folder is None else Path(audio_folder).expanduser()
    finder = Finder("en" if language is None else language, encoding, recordings)
    findings, name = Findings(str(layout.warnings)), _model_name(transcribe)
    entries = [entry for path in paths for entry in finder.entries(path, layout.root, findings)]
    if name:
        _spare_other_experiments(entries, paths, layout)
    chosen_device = functools.cache(lambda: _device(device))
    speech_encoder = functools.cache(lambda: _encoder(encoder, before, layout, chosen_device()))

    @functools.cache
    def whisper() -> Whisper:
        speech_encoder()  # a mistake in naming it should not wait for an hour of transcribing
        return Whisper(str(name), chosen_device())

    transcriber = Transcriber(layout, finder, findings, name, whisper)
    entries = transcriber.complete(entries, functools.partial(_inspect, source=paths[0]), language)
    jobs = _check(entries, paths[0], findings, bool(name), words)
    if not jobs:
        raise UserError(f"No clip can be prepared from {listed(map(str, paths))}.{_dropped_lines(entries)}")
    _name(jobs, layout)
    model = speech_encoder()
    if name:
        _compare(jobs, transcriber, findings, words)
    _judge_sound(jobs, paths[0], findings)

    layout.note_encoder(model.identity)
    for folder in (layout.root, layout.audio, layout.speech, layout.record.parent):
        remove_unfinished(folder)
    due = [job for job in jobs if not _is_current(job, layout)]
    for job in progress(due, "Preparing", len(due), "clip"):
        job.entry.fault = _make(job, layout, model)
    done = [job for job in jobs if job.entry.fault is None]
    _write_tables(layout, entries, done)
    if warnings := "".join(f"{note}\n" for note in findings.notes if note.startswith("Warning")):
        write_text(layout.warnings, warnings)
    else:
        layout.warnings.unlink(missing_ok=True)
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


def _model_name(given: PathLike | None) -> str | None:
    if given == "":
        raise UserError(f"--transcribe is empty. Name a Whisper model, as in {_TRANSCRIBE}.")
    if given is None:
        return None
    return str(folder.absolute()) if (folder := Path(given).expanduser()).is_dir() else str(given)


def _spare_other_experiments(entries: list[Entry], sources: list[Path], own: Layout) -> None:
    """A folder of recordings may hold an earlier experiment, whose clips would be transcribed as new speech."""
    for entry in (entry for entry in entries if entry.text is None and entry.fault is None):
        other, named = Layout(entry.path.parent.parent), {entry.path, entry.path.parent} & set(sources)
        made = entry.path.parent == other.audio or (entry.path.parent == other.clips and other.cuts.is_dir())
        if made and not named and other.root.resolve() != own.root.resolve():
            entry.fault = f"it is a clip of the experiment {other.root}"


def _encoder(
    name: PathLike | None, before: dict[str, str] | None, layout: Layout, device: torch.device
) -> SpeechEncoder:
    model = SpeechEncoder(str(name or (before["name"] if before else DEFAULT_ENCODER)), device)
    if before is not None and not is_same_encoder(before, model.identity):
        raise UserError(f"{layout.root} was prepared with another encoder, {before['name']}. Choose another --output.")
    return model


def _inspect(entries: list[Entry], source: Path) -> list[tuple[Entry, AudioInfo]]:
    """Return the entries whose recordings can be decoded, and give the others their fault."""
    usable, found = [entry for entry in entries if entry.fault is None], []
    outcomes = check_files([str(entry.path) for entry in usable], inspect_audio, source.absolute(), "recording")
    for entry, outcome in zip(usable, outcomes, strict=True):
        if isinstance(outcome, str):
            entry.fault = f"{readable_name(entry.path.name)} {outcome}"
        else:
            found.append((entry, AudioInfo(*outcome)))
    return found


def _check(
    entries: list[Entry], source: Path, findings: Findings, transcribes: bool, words: Pronunciations
) -> list[_Job]:
    """Give each entry that cannot be used its fault, before the slow work starts."""
    for language in {entry.language for entry in entries if entry.fault is None}:
        require_language(language)
    jobs = []
    first_use: dict[Path, str] = {}
    for entry, info in _inspect(entries, source):
        name = readable_name(entry.path.name)
        if fault := _audio_fault(entry.path, info):
            cuttable = info.peak and frames_of(info) > LONGEST and not transcribes
            entry.fault = f"{name} {fault}" + (f"; {_TRANSCRIBE} cuts it into clips" if cuttable else "")
        elif entry.text is None:
            entry.fault = f"there is no {readable_name(entry.path.stem)}.txt beside it; {_TRANSCRIBE} transcribes it"
        elif not entry.text.strip():
            entry.fault = "its text is empty" + ("" if transcribes else f"; {_TRANSCRIBE} transcribes recordings")
        elif entry.path.resolve() in first_use:
            entry.fault = f"{name} is listed already, in {first_use[entry.path.resolve()]}"
        else:
            try:
                jobs.append(job := _Job(entry, info, read_aloud(entry.text, entry.language, words)))
            except UserError as error:
                entry.fault = str(error)
                continue
            first_use[entry.path.resolve()] = entry.where
            cut_short = f"{name} is shorter than its header says" if info.cut_short else None
            misfit = quality.misfit(job.reading, info.frames / info.rate)
            for warning in filter(None, [*job.reading.warnings, cut_short, misfit]):
                findings.warn(f"{entry.where}: {warning}.")
    if len(speakers := sorted({job.entry.speaker for job in jobs} - {""})) > 1:
        findings.warn(f"the speakers {listed(speakers, 4)} are all taken as one voice.")
    return jobs


def _compare(jobs: list[_Job], transcriber: Transcriber, findings: Findings, words: Pronunciations) -> None:
    for job in progress(jobs, "Checking transcripts", len(jobs), "clip"):
        entry = job.entry
        heard, reading = transcriber.hear(entry.path, job.info.digest, entry.language), None
        with contextlib.suppress(UserError):  # it heard nothing that can be pronounced
            reading = read_aloud(heard, entry.language, words)
        if heard != entry.text and (share := quality.disagreement(job.reading, reading, entry.language)) > _DISAGREES:
            findings.warn(f"{entry.where}: the text differs by {share:.0%} from what Whisper hears, {heard[:200]!r}.")


def _judge_sound(jobs: list[_Job], source: Path, findings: Findings) -> None:
    outcomes = check_files([str(job.entry.path) for job in jobs], quality.sound_flaws, source.absolute(), "sound")
    flawed: dict[str, list[Entry]] = {}
    for job, flaws in zip(jobs, outcomes, strict=True):
        for flaw in [flaws] if isinstance(flaws, str) else flaws:
            flawed.setdefault(flaw, []).append(job.entry)
    for flaw, entries in flawed.items():
        warnings = [f"{entry.where}: {readable_name(entry.path.name)} {flaw}." for entry in entries]
        findings.warn_of_many(warnings, _MOST_FLAWS_PRINTED)


def _audio_fault(path: Path, info: AudioInfo) -> str | None:
    if info.peak == 0:
        return f"is silent: it {quality.CANCELS}" if quality.cancels(path) else "is silent"
    if info.peak > _HIGHEST_PEAK:
        return f"peaks at {info.peak:.3g} times full scale, and the limit is {_HIGHEST_PEAK}"
    return length_fault(frames_of(info))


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
