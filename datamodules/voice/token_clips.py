"""Read an experiment folder for the first stage: each clip's phonemes, tokens and BERT features."""

import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.checking import write_cached
from datamodules.findings import Findings
from datamodules.voice.experiment import Line, read_lines, read_speech
from datamodules.voice.layout import Layout
from lit_tasks.console import progress
from lit_tasks.errors import UserError, listed
from lit_tasks.files import cache_folder, read_text
from lit_tasks.voice.gpt.batches import BERT_WIDTH, FASTEST, SLOWEST, TOKENS_A_SECOND, Example, pace
from lit_tasks.voice.gpt.bert import Bert, Span, aligned_spans
from lit_tasks.voice.gpt.files import MOST_SECONDS
from lit_tasks.voice.gpt.tokens import Tokenizer
from lit_tasks.voice.versions import STORED_HOP

TOKEN_TABLE = "6-name2semantic.tsv"
_MOST_PHONEMES = 540


class TokenClip(NamedTuple):
    """`bert` is the file of a Mandarin clip's features."""

    name: str
    phonemes: tuple[int, ...]
    tokens: np.ndarray
    bert: Path | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.tokens.tobytes()).hexdigest()

    def load(self) -> Example:
        features = None if self.bert is None else _read_bert(self.bert, len(self.phonemes))
        return Example(torch.tensor(self.phonemes), torch.from_numpy(self.tokens).long(), features)


def read_token_clips(
    root: Path, tokenizer: Tokenizer | None, bert: str, stored_bert: bool, findings: Findings
) -> list[TokenClip]:
    """Return the clips that can be trained on, by name, and report the rest.

    Args:
        root: The experiment folder.
        tokenizer: Makes the tokens; with none, they are read from the original's table.
        bert: The model that makes Mandarin features.
        stored_bert: Take the original's files of features, where there are any.
        findings: Gets each clip that is left out.
    """
    layout, clips = Layout(root), []
    lines, table = read_lines(layout, findings), {} if tokenizer else _read_token_table(root / TOKEN_TABLE, findings)
    if unlisted := sorted(table.keys() - lines.keys()):
        findings.warn(f"{layout.table.name} has no usable line for {listed(unlisted, 5)}, so they are left out.")
    for name in progress(sorted(lines), "Reading tokens", len(lines), "clip"):
        if not (layout.speech_of(name).is_file() if tokenizer else name in table):
            findings.warn(f"{name} is left out: it has no entry in {layout.speech.name if tokenizer else TOKEN_TABLE}.")
            continue
        try:
            tokens = _made(layout, name, tokenizer) if tokenizer else table[name]
            _require_current(layout.audio / name, len(tokens))
        except UserError as error:
            findings.fault(f"{name}: {error}")
            continue
        if fault := selection_fault(len(lines[name].phonemes), len(tokens)):
            findings.warn(f"{name} is left out: it {fault}.")
        else:
            clips.append(TokenClip(name, lines[name].phonemes, tokens))
    return _with_bert(clips, lines, bert, root / "3-bert" if stored_bert else None, findings)


def selection_fault(phonemes: int, tokens: int) -> str | None:
    if tokens > MOST_SECONDS * TOKENS_A_SECOND:
        return f"lasts {tokens / TOKENS_A_SECOND:.2f} s, and the limit is {MOST_SECONDS}"
    if phonemes > _MOST_PHONEMES:
        return f"has {phonemes} phonemes, and the limit is {_MOST_PHONEMES}"
    if not (tokens and SLOWEST <= pace(phonemes, tokens) <= FASTEST):
        return f"has {pace(phonemes, tokens):.3g} phonemes a second, and speech has {SLOWEST} to {FASTEST}"
    return None


def _read_token_table(path: Path, findings: Findings) -> dict[str, np.ndarray]:
    table: dict[str, np.ndarray] = {}
    for number, line in enumerate(read_text(path, "table", 2000, note=findings.note).split("\n"), 1):
        name, _, written = line.partition("\t")
        if not line.strip() or (number == 1 and name == "item_name"):
            continue
        words, where = written.split(), f"{path.name}, line {number}"
        if not (words and all(word.isascii() and word.isdecimal() and len(word) < 7 for word in words)):
            findings.fault(f"{where} needs a name, a tab, and tokens that are whole numbers")
        elif not np.array_equal(table.setdefault(name, tokens := np.array(words, np.int32)), tokens):
            findings.fault(f"{where} lists {name} again, with other tokens")
    return table


def _made(layout: Layout, name: str, tokenizer: Tokenizer) -> np.ndarray:
    speech = read_speech(layout.speech_of(name))
    if len(speech) != tokenizer.width:
        raise UserError(f"its speech features have {len(speech)} channels, and the codebook takes {tokenizer.width}")
    return tokenizer(speech).int().numpy() if speech.shape[1] > 1 else np.zeros(0, np.int32)


def _require_current(audio: Path, tokens: int) -> None:
    """The original keeps a clip's old tokens and features when its audio changes."""
    if audio.is_file() and abs((expected := audio.stat().st_size // (4 * STORED_HOP)) - tokens) > 2:
        raise UserError(f"it has {tokens} tokens and its audio needs {expected}, so they are from another recording")


def _with_bert(
    clips: list[TokenClip], lines: dict[str, Line], name: str, stored: Path | None, findings: Findings
) -> list[TokenClip]:
    model, usable = None, []
    for clip in progress(clips, "Reading BERT features", len(clips), "clip"):
        path = stored / f"{clip.name}.pt" if stored and (stored / f"{clip.name}.pt").is_file() else None
        try:
            if path is not None:
                _read_bert(path, len(clip.phonemes))
            spans = [] if path else aligned_spans(*lines[clip.name])
        except UserError as error:
            findings.fault(f"{clip.name}: {error}")
            continue
        if spans:
            path = _cache_file(name, spans, len(clip.phonemes))
            if not _is_cached(path, len(clip.phonemes)):
                model = model or Bert(name, "--data.bert")
                torch.save(model(spans, len(clip.phonemes)).half(), file := io.BytesIO())
                write_cached(path, file.getvalue())
        usable.append(clip._replace(bert=path))
    return usable


def _cache_file(model: str, spans: Sequence[Span], phonemes: int) -> Path:
    """It is named after the text and the model's files, so that it outlives neither."""
    stamps = [(each.name, each.stat().st_mtime_ns) for each in sorted(Path(model).glob("*")) if each.is_file()]
    key = hashlib.sha256(json.dumps([model, stamps, spans, phonemes]).encode()).hexdigest()
    return cache_folder() / "voice-bert-1" / f"{key[:32]}.pt"


def _is_cached(path: Path, phonemes: int) -> bool:
    try:
        _read_bert(path, phonemes)
    except UserError:
        return False
    return True


def _read_bert(path: Path, phonemes: int) -> Tensor:
    try:
        features = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can fail in any way
        raise UserError(f"{path} is missing or damaged, or holds more than a tensor") from error
    if not (isinstance(features, Tensor) and features.shape == (BERT_WIDTH, phonemes) and features.isfinite().all()):
        raise UserError(f"{path} does not hold finite features for the clip's {phonemes} phonemes. Delete it")
    return features.detach()
