"""Check the recordings that `predict` is given, and turn their transcripts into phonemes."""

from pathlib import Path

from datamodules.checking import Outcome, check_files
from datamodules.findings import Findings
from datamodules.voice.datasets import Source
from datamodules.voice.lists import Entry, Finder
from datamodules.voice.quality import misfit
from lit_tasks.errors import UserError, listed
from lit_tasks.media.audio import AudioInfo, inspect_audio, is_audio_name
from lit_tasks.voice.text import read_aloud, require_language
from lit_tasks.voice.text.symbols import IDS

_MOST_SECONDS = 600
_REFERENCE_SECONDS = 3, 10


def find_sources(
    source: Path, text: str | None, finder: Finder, findings: Findings, is_reference: bool
) -> list[Source]:
    """Return the usable recordings of a file, a folder or a list. Among several, a bad one is skipped by name."""
    entries, alone = finder.entries(source, findings=findings), is_audio_name(source.name) and not source.is_dir()
    if not alone and (is_reference or text is not None):
        raise UserError(f"{'--data.reference' if is_reference else '--data.text'} needs one recording, not {source}.")
    if text is not None:
        entries[0].text, entries[0].fault = text, None
    usable = [entry for entry in entries if entry.fault is None]
    for language in {entry.language for entry in usable if entry.text is not None}:
        require_language(language)
    files = [str(entry.path) for entry in usable]
    outcomes = dict(zip(files, check_files(files, inspect_audio, source.absolute(), "recording"), strict=True))
    sources: dict[Path, Source] = {}
    for entry in entries:
        try:
            if entry.fault is not None or entry.path in sources:
                raise UserError(entry.fault or "the recording is listed already")
            seconds = _check_audio(entry, outcomes[str(entry.path)], is_reference, findings)
            sources[entry.path] = Source(entry.where, entry.path, _phonemes(entry, seconds, findings))
        except UserError as error:
            if alone:
                raise UserError(f"{entry.where}: {error}.") from error
            findings.fault(f"{entry.where}: {error}")
    findings.settle(skip=True)
    if not sources:
        raise UserError(f"{source} has no usable recording.")
    if untranscribed := [entry.where for entry in usable if entry.text is None and entry.path in sources]:
        findings.warn(
            f"there is no transcript for {listed(untranscribed, 3)}, so the words may be less clear. "
            "Put it in a .txt file beside the recording."
        )
    return list(sources.values())


def _check_audio(entry: Entry, outcome: Outcome, is_reference: bool, findings: Findings) -> float:
    """Return its length in seconds."""
    if isinstance(outcome, str):
        raise UserError(f"it {outcome}")
    info = AudioInfo(*outcome)
    seconds, (low, high) = info.frames / info.rate, _REFERENCE_SECONDS
    if is_reference and not (low <= seconds <= high and info.peak):
        raise UserError(
            f"a reference must have {low} to {high} s of speech, and it has {seconds * bool(info.peak):.1f}"
        )
    if seconds > _MOST_SECONDS:
        raise UserError(f"it lasts {seconds:.0f} s, and the limit is {_MOST_SECONDS}")
    if info.cut_short:
        findings.warn(f"{entry.where} is shorter than its header says. The {seconds:.2f} s that it holds are used.")
    return seconds


def _phonemes(entry: Entry, seconds: float, findings: Findings) -> list[int]:
    if entry.text is None:
        return [IDS[","]]  # the network needs something to attend to
    reading = read_aloud(entry.text, entry.language)
    for warning in filter(None, [*reading.warnings, misfit(reading, seconds)]):
        findings.warn(f"{entry.where}: {warning}.")
    return [IDS[symbol] for symbol in reading.phonemes]
