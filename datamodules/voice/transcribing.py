"""Turn long or untranscribed recordings into lines of an experiment's clips.list, doing only what is not done yet."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from datamodules.checking import short_hash
from datamodules.findings import Findings
from datamodules.voice import quality
from datamodules.voice.buckets import LONGEST, SHORTEST, frames_of
from datamodules.voice.cut_list import Cut, CutList
from datamodules.voice.cutting import find_clips
from datamodules.voice.layout import Layout
from datamodules.voice.lists import Entry, Finder
from datamodules.voice.whisper import Whisper
from lit_tasks.console import bar, progress
from lit_tasks.errors import UnreadableFile, listed
from lit_tasks.files import read_text, remove_unfinished, write_text
from lit_tasks.media.audio import AudioInfo, Recording, inspect_audio, read_segment
from lit_tasks.media.files import readable_name
from lit_tasks.media.wav import write_wav
from lit_tasks.voice.text import LANGUAGES, require_language

# Whisper's probability, above which its opinion of the language is acted on.
_SURE = 0.8

Inspector = Callable[[list[Entry]], list[tuple[Entry, AudioInfo]]]


class Transcriber:
    def __init__(
        self, layout: Layout, finder: Finder, findings: Findings, model: str | None, load: Callable[[], Whisper]
    ) -> None:
        """
        Args:
            layout: The experiment's.
            finder: Reads its list.
            findings: Is given the warnings.
            model: The model's name. Without one, only what was transcribed earlier is used.
            load: Returns that model, and is not called unless there is work for it.
        """
        self._layout, self._finder, self._findings, self._model, self._whisper = layout, finder, findings, model, load
        self._list = CutList(layout, finder, findings)

    def complete(self, entries: list[Entry], inspect: Inspector, language: str | None) -> list[Entry]:
        """Return the entries, with the list's lines in the place of each recording that needs cutting."""
        if not (self._model or self._list.cuts):
            return entries
        made = self._made()
        raw = [
            (entry, info)
            for entry, info in inspect([entry for entry in entries if entry.path.resolve() not in made])
            if _is_raw(entry, info) and (self._model or self._is_finished(info))
        ]
        if not raw:
            return entries
        self._list.start_over_if_deleted()
        for folder in (self._layout.root, self._layout.clips, self._layout.cuts):
            remove_unfinished(folder)
        speaker = next((entry.speaker for entry in entries if entry.speaker), "voice")
        first_use: dict[str, Entry] = {}
        with bar("Transcribing", round(sum(info.frames / info.rate for _, info in raw)), "s", delay=0.5) as shown:
            for entry, info in raw:
                goal = shown.n + round(info.frames / info.rate)
                try:
                    if (first := first_use.setdefault(info.digest, entry)) is not entry:
                        entry.fault = f"it is the same recording as {first.where}"
                    else:
                        told = entry.language if entry.names_language or language else None
                        entry.fault = self._transcribe(entry, info, told, entry.speaker or speaker, shown.update)
                except UnreadableFile as error:
                    entry.fault = str(error)
                shown.update(max(min(goal, shown.total) - shown.n, 0))
        done = {entry.path.resolve(): self._list.cuts[info.digest] for entry, info in raw if entry.fault is None}
        return self._with_the_lines(entries, done) if done else entries

    def hear(self, clip: Path, digest: str, language: str) -> str:
        """Return what the model hears in a clip, from memory if it has been asked before."""
        kept = self._layout.heard / f"{short_hash(ascii((self._model, language, digest)).encode())}.txt"
        if not kept.is_file():
            write_text(kept, self._whisper()(clip, language) + "\n")
        return read_text(kept, "transcript", encoding="utf-8").strip()

    def _made(self) -> set[Path]:
        return {path for cut in self._list.cuts.values() for path in self._list.paths(cut)}

    def _is_finished(self, info: AudioInfo) -> bool:
        cut = self._list.cuts.get(info.digest)
        return cut is not None and cut.listed == len(cut.clips) and self._layout.list.exists()

    def _transcribe(
        self, entry: Entry, info: AudioInfo, language: str | None, speaker: str, advance: Callable[[int], object]
    ) -> str | None:
        """Give each of a recording's clips its line, or return why the recording cannot be used."""
        if language:
            require_language(language)
        cut = self._list.cuts.get(info.digest) or _cut(entry.path, info)
        if not cut.clips:
            return "it holds only steady noise or a tone, with no speech"
        if not cut.listed:
            if fault := self._settle_language(entry, info, cut, language):
                return fault
            self._list.save(cut)
        elif language not in (None, cut.language):
            self._findings.warn(
                f"{entry.where} was transcribed as '{cut.language}', and its lines stay as they are. "
                f"To transcribe everything afresh, delete {self._layout.list}."
            )
        for name, start, stop in cut.clips[cut.listed :]:
            clip = self._write(entry.path, info, name, start, stop)
            self._list.add_next(cut, speaker, self.hear(clip, inspect_audio(clip).digest, cut.language))
            advance((stop - start) // info.rate)
        unused = ["is too long for one clip, so its transcript is not used"] * bool((entry.text or "").strip())
        for warning in [*cut.warnings, *unused]:
            self._findings.warn(f"{entry.where} {warning}.")
        return None

    def _settle_language(self, entry: Entry, info: AudioInfo, cut: Cut, told: str | None) -> str | None:
        """Told the wrong language, Whisper translates, and the text looks fine."""
        longest = max(cut.clips, key=lambda clip: clip[2] - clip[1])
        odds = self._whisper().languages(self._write(entry.path, info, *longest))
        likeliest = max(odds, key=odds.__getitem__)
        guess = max(LANGUAGES, key=lambda code: odds.get(code, 0))
        earlier = Counter(each.language for each in self._list.cuts.values() if each.listed)
        if earlier and odds.get(guess, 0) <= _SURE:  # a word or two say little
            guess = earlier.most_common(1)[0][0]
        cut.language = told or guess
        asked = self._whisper().stand_in_for(cut.language)
        warnings = [f"is written as '{asked}', since the model does not know Cantonese"] * (asked != cut.language)
        if likeliest != asked and odds[likeliest] > _SURE:
            if told is None:
                return (
                    f"it sounds like the language '{likeliest}'; if it is one of {listed(LANGUAGES)}, give --language"
                )
            warnings.append(f"sounds like the language '{likeliest}', and is transcribed as '{told}'")
        elif told is None and guess not in earlier:
            self._findings.note(f"{entry.where} is taken to be in '{cut.language}'. If it is not, give --language.")
        require_language(cut.language)
        for warning in warnings:
            self._findings.warn(f"{entry.where} {warning}.")
        return None

    def _write(self, source: Path, info: AudioInfo, name: str, start: int, stop: int) -> Path:
        if not (clip := self._layout.clips / name).exists():  # the user may have edited it
            write_wav(clip, [read_segment(source, info.rate, start, stop - start) / max(info.peak, 1)], info.rate)
        return clip

    def _with_the_lines(self, entries: list[Entry], done: dict[Path, Cut]) -> list[Entry]:
        path, made = self._layout.list, self._made()
        wanted = {clip for cut in done.values() for clip in self._list.paths(cut)}
        # A search of a folder may have come upon our clips, which have no .txt files.
        kept = [
            entry
            for entry in entries
            if entry.fault
            or not (entry.path.resolve() in done or (entry.text is None and entry.path.resolve() in made))
        ]
        read = {entry.where for entry in entries if entry.source == path.resolve()}
        given, stale = {entry.path.resolve() for entry in entries if entry.fault is None and entry.text}, []
        has_lines = self._finder.text(path, "list", self._findings).strip()
        for line in self._finder.entries(path, findings=self._findings) if has_lines else []:
            if line.where in read or (clip := line.path.resolve()) in given or clip in done:
                continue
            if clip in made and clip not in wanted:
                stale.append(line.where)
            else:
                kept.append(line)
        if stale:
            self._findings.warn(
                f"{len(stale)} line(s) are left out, since the recording that they were cut from has changed or is "
                f"not among the sources: {listed(stale, 3)}. To use every line, give {path} as a source."
            )
        if deleted := sorted(clip.name for clip in wanted - {entry.path.resolve() for entry in kept}):
            self._findings.note(f"Left out, having no usable line in {path.name}: {listed(deleted, 3)}.")
        self._findings.note(f"The transcripts are in {path}. Correct or delete lines there, and run this again.")
        return kept


def _is_raw(entry: Entry, info: AudioInfo) -> bool:
    length = frames_of(info)
    return bool(info.peak) and length > SHORTEST and (length > LONGEST or not (entry.text or "").strip())


def _cut(path: Path, info: AudioInfo) -> Cut:
    with Recording(path) as recording:
        blocks = progress(recording.blocks(size=info.rate), "Finding pauses", -(-info.frames // info.rate), "s")
        spans = find_clips(blocks, info.rate, info.frames)
    stem = re.sub(r"[^\w-]+", "_", readable_name(path.stem))[:40]
    clips = [(f"{stem}-{info.digest[:8]}-{_clock(start // info.rate)}.wav", start, stop) for start, stop, _ in spans]
    warnings = [quality.CANCELS] * quality.cancels(path) + ["is shorter than its header says"] * info.cut_short
    if forced := [name for (name, *_), span in zip(clips, spans, strict=True) if span.forced]:
        warnings.append(f"goes on too long without a clear pause, so a word may be cut at the end of {listed(forced)}")
    return Cut(info.digest, clips, warnings)


def _clock(seconds: int) -> str:
    return f"{seconds // 3600:02}h{seconds // 60 % 60:02}m{seconds % 60:02}s"
