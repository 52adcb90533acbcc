"""The data of the g2p_en package: its homographs, and its small network for words that no dictionary has.

The package itself is never imported, because that starts a download.
"""

import functools
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch

from lit_tasks.voice.text.symbols import ARPABET

_END_OF_WORD, _FIRST_LETTER = 2, 3
_START, _STOP = 2, 3
_OUTPUTS = ["", "", "", "", *sorted([*ARPABET, "UW"])]
_MOST_PHONEMES = 20


def _file(name: str) -> Path:
    return Path(str(distribution("g2p_en").locate_file(f"g2p_en/{name}")))


@functools.cache
def homographs() -> dict[str, tuple[list[str], list[str]]]:
    """Return the words that sound different as verbs, with the verb's phonemes first."""
    rows = (line.strip().split("|") for line in _file("homographs.en").read_text(encoding="utf-8").splitlines())
    return {row[0].lower(): (row[1].split(), row[2].split()) for row in rows if len(row) == 4 and row[3] == "V"}


@functools.cache
def _weights() -> dict[str, torch.Tensor]:
    with np.load(_file("checkpoint20.npz")) as arrays:
        return {name: torch.from_numpy(arrays[name]) for name in arrays}


def _advance(side: str, token: int, state: torch.Tensor) -> torch.Tensor:
    weights = _weights()
    cell = (weights[f"{side}_{name}"] for name in ("w_ih", "w_hh", "b_ih", "b_hh"))
    return torch.gru_cell(weights[f"{side}_emb"][token][None], state, *cell)


def guess(word: str) -> list[str]:
    """Pronounce a word of the letters a to z."""
    weights = _weights()
    state = torch.zeros(1, weights["enc_w_hh"].shape[1])
    for token in [*(_FIRST_LETTER + ord(letter) - ord("a") for letter in word), _END_OF_WORD]:
        state = _advance("enc", token, state)
    token, phonemes = _START, []
    for _ in range(_MOST_PHONEMES):
        state = _advance("dec", token, state)
        if (token := int((weights["fc_w"] @ state[0] + weights["fc_b"]).argmax())) == _STOP:
            break
        phonemes.append(_OUTPUTS[token])
    return phonemes
