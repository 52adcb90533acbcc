"""The BERT features that the first stage reads beside Mandarin phonemes. Other languages get zeros."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_tasks.errors import UserError, hub_failure
from lit_tasks.files import PathLike
from lit_tasks.voice.encoder import quiet_transformers
from lit_tasks.voice.gpt.batches import BERT_WIDTH
from lit_tasks.voice.pretrained import find_pretrained
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.text.scripts import HAN
from lit_tasks.voice.text.symbols import PUNCTUATION, SYMBOLS
from lit_tasks.weights import NO_REMOTE_CODE

_FOLDER = "chinese-roberta-wwm-ext-large"
_LAYER = -3
_MARKS = re.escape(PUNCTUATION)
_RUN = re.compile(f"(?:^[{_MARKS}]+)?[{HAN}][{HAN}{_MARKS}]*")
_FINAL = re.compile(r"(En?|[a-z]+0?)[1-5]")


class Span(NamedTuple):
    """A run of Mandarin in a text: its first phoneme's place, its characters, and how many phonemes each has."""

    start: int
    characters: str
    counts: Sequence[int]


def mandarin_spans(runs: Sequence[Reading]) -> list[Span]:
    spans, start = [], 0
    for run in runs:
        if run.language == "zh" and run.per_character:
            spans.append(Span(start, run.normalized, run.per_character))
        start += len(run.phonemes)
    return spans


def aligned_spans(phonemes: Sequence[int], normalized: str) -> list[Span]:
    """Find the Mandarin of a prepared line, which names no language. A character has an initial and a final."""
    symbols, spans, end = [SYMBOLS[each] for each in phonemes], [], 0
    kinds = "".join("f" if _FINAL.fullmatch(each) else "?" if each == "UNK" else "-" for each in symbols)
    if "f" not in kinds:
        return []
    for run in _RUN.findall(normalized):
        counts = [1 if character in PUNCTUATION else 2 for character in run]
        if match := re.compile("".join("[^f]" if count == 1 else "[^f][f?]" for count in counts)).search(kinds, end):
            spans.append(Span(match.start(), run, counts))
            end = match.end()
    covered = sum(kinds.count("f", span.start, span.start + sum(span.counts)) for span in spans)
    if len(spans) < len(_RUN.findall(normalized)) or covered < kinds.count("f"):
        raise UserError(f"its Mandarin phonemes are not those of its text {normalized[:40]!r}")
    return spans


def find_bert(given: PathLike | None, *neighbours: str | Path | None) -> str:
    """Return a folder, or a name on the hub."""
    if given is None:
        return str(find_pretrained(_FOLDER, *neighbours) or f"hfl/{_FOLDER}")
    return str(folder.absolute() if (folder := Path(given).expanduser()).is_dir() else given)


class Bert:
    def __init__(self, name: str, flag: str, width: int = BERT_WIDTH) -> None:
        from transformers import AutoModel, AutoTokenizer

        advice = f"Mandarin needs GPT-SoVITS's pretrained_models/{_FOLDER}: give that folder as {flag}."
        try:
            with quiet_transformers(name):
                self._tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                self._model, report = AutoModel.from_pretrained(
                    name, dtype=torch.float32, output_loading_info=True, **NO_REMOTE_CODE
                )
        except Exception as error:  # the hub and a damaged folder can fail in any way
            raise UserError(f"The BERT {name} could not be loaded ({hub_failure(error)}). {advice}") from error
        config = self._model.eval().config
        if config.model_type != "bert" or config.hidden_size != width or config.num_hidden_layers < 2:
            raise UserError(f"{name} is not a BERT of {width} channels. {advice}")
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise UserError(f"The BERT {name} lacks {len(missing)} tensors, such as {min(missing)}.")
        if self._tokenizer.convert_tokens_to_ids("我") == self._tokenizer.unk_token_id:
            raise UserError(f"The BERT {name} has no Chinese vocabulary. {advice}")

    def __call__(self, spans: Sequence[Span], phonemes: int) -> Tensor:
        """Return [width, phonemes], with zeros outside the spans."""
        config = self._model.config
        features, most = torch.zeros(config.hidden_size, phonemes), config.max_position_embeddings - 2
        for start, text, counts in spans:
            vectors = torch.cat([self._vectors(text[at : at + most]) for at in range(0, len(text), most)])
            features[:, start : start + sum(counts)] = vectors.repeat_interleave(torch.tensor(counts), 0).T
        return features

    @torch.no_grad()
    def _vectors(self, text: str) -> Tensor:
        """Each character is looked up alone, so that it is always one token."""
        ids = self._tokenizer.convert_tokens_to_ids([self._tokenizer.cls_token, *text, self._tokenizer.sep_token])
        with torch.autocast("cpu", enabled=False):
            return self._model(torch.tensor([ids]), output_hidden_states=True).hidden_states[_LAYER][0, 1:-1]
