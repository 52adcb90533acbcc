"""From text to sound: pieces, their tokens from the first stage, and their mels from the second."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lit_tasks.console import say
from lit_tasks.errors import UserError, check_choice, check_range
from lit_tasks.files import read_text
from lit_tasks.media.audio import inspect_audio, read_audio
from lit_tasks.voice import splitting, synthesis
from lit_tasks.voice.batches import Clip
from lit_tasks.voice.gpt import decoding
from lit_tasks.voice.gpt.batches import FASTEST, SLOWEST, TOKENS_A_SECOND, pace
from lit_tasks.voice.gpt.bert import Bert, Span, mandarin_spans
from lit_tasks.voice.gpt.network import TokenNetwork
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.text import LANGUAGES, language_code, read_runs, require_language
from lit_tasks.voice.text.pronunciations import Pronunciations
from lit_tasks.voice.text.reading import Reading
from lit_tasks.voice.text.symbols import IDS, PUNCTUATION, SYMBOLS
from lit_tasks.voice.versions import STORED_RATE
from lit_tasks.voice.vocoding import Renderer

_FEWEST_PHONEMES = 6
_DRAWS = 3
_REFERENCE_SECONDS = 3, 10


@dataclass(frozen=True)
class Delivery:
    """How a text is said. `VoiceLoRA.speak` describes the fields."""

    sampler: decoding.Sampler
    sampling: synthesis.Sampling
    pause: float = 0.3
    batch_size: int = 4

    def __post_init__(self) -> None:
        check_range("sample_steps", self.sampling.steps, 1, 1000)
        check_range("guidance", self.sampling.guidance, 0, 10)
        check_range("speed", self.sampling.speed, 0.5, 2)
        check_range("seed", self.sampling.seed, 0, 2**63)
        check_range("pause", self.pause, 0, 60)
        check_range("batch_size", self.batch_size, 1, 256)


class Piece(NamedTuple):
    """A text that is said in one go, and its phoneme ids."""

    text: str
    phonemes: Tensor
    mandarin: Sequence[Span]

    @classmethod
    def of(cls, text: str, runs: Sequence[Reading]) -> "Piece":
        for warning in chain.from_iterable(run.warnings for run in runs):
            say(f"Warning: in {_quoted(text)}, {warning}.")
        return cls(text, torch.tensor([IDS[each] for run in runs for each in run.phonemes]), mandarin_spans(runs))


class Reference(NamedTuple):
    """The recording that both stages continue, at 32 kHz, and what is said in it."""

    wave: Tensor
    transcript: Piece


def checked_language(written: str, flag: str) -> str:
    code = language_code(written) or written.strip().lower()
    check_choice(flag, code, (*LANGUAGES, "auto"))
    if code != "auto":
        require_language(code)
    return code


def read_pieces(text: str, language: str, method: str, words: Pronunciations | None = None) -> list[Piece]:
    check_choice("split", method, splitting.METHODS)
    pieces, skipped, heard = [], [], set()
    for piece in splitting.split(text, language, method):
        try:
            runs = read_runs(piece, language, words)
        except UserError as error:
            if "nothing to pronounce" not in str(error):
                raise
            skipped.append(piece)
            continue
        if sum(len(run.phonemes) for run in runs) < _FEWEST_PHONEMES:
            runs = read_runs(f".{piece}", language, words)
        pieces.append(Piece.of(piece, runs))
        heard |= {run.language for run in runs}
    if not pieces:
        raise UserError(f"The text has nothing to pronounce in the language '{language}'.")
    if {"ja", "zh"} <= heard:
        say("Warning: clauses with no kana are read as Mandarin. If they are Japanese too, give --language ja.")
    for piece in skipped:
        say(f"Warning: {_quoted(piece)} has nothing to pronounce in the language '{language}', and is left out.")
    return pieces


def read_reference(path: Path, text: str | None, language: str, words: Pronunciations | None = None) -> Reference:
    if not path.is_file():
        raise UserError(f"The reference {path} is not a file.")
    info, (low, high) = inspect_audio(path), _REFERENCE_SECONDS
    if not low <= (seconds := bool(info.peak) * info.frames / info.rate) <= high:
        raise UserError(f"A reference must have {low} to {high} s of speech, and {path} has {seconds:.1f}.")
    if text is None and not path.with_suffix(".txt").is_file():
        raise UserError(f"Say what is said in {path}: with --reference_text, or in a .txt file beside it.")
    text = splitting.with_stop(read_text(path.with_suffix(".txt"), "transcript") if text is None else text, language)
    try:
        transcript = Piece.of(text, read_runs(text, language, words))
    except UserError as error:
        raise UserError(f"The reference's transcript cannot be read: {error}.") from error
    return Reference(torch.from_numpy(read_audio(path, STORED_RATE)), transcript)


def stored_reference(wave: Tensor, phonemes: Tensor, mandarin: Sequence[Span]) -> Reference:
    """A training clip's transcript need not end in a stop, and without one its words run on into the output."""
    if SYMBOLS[int(phonemes[-1])] not in PUNCTUATION:
        phonemes = torch.cat([phonemes, torch.tensor([IDS["."]])])
    return Reference(wave, Piece("", phonemes, mandarin))


class Narrator:
    """Says pieces in the voice of one reference."""

    def __init__(
        self,
        gpt: TokenNetwork,
        network: Synthesizer,
        encoder: Callable[..., Tensor],
        bert: Bert | None,
        reference: Reference,
        delivery: Delivery,
    ) -> None:
        self._gpt, self._network, self._bert, self._delivery = gpt, network, bert, delivery
        self._transcript = transcript = reference.transcript
        rate = len(transcript.phonemes) * STORED_RATE / len(reference.wave)
        if not SLOWEST <= rate <= FASTEST:
            say(
                f"Warning: the reference has {rate:.1f} phonemes a second, so its transcript is probably not what it "
                "says. Words may be added or lost."
            )
        with torch.no_grad():
            utterance = synthesis.Utterance(reference.wave, transcript.phonemes)
            clip: Clip = synthesis.clip_from_recording(network, encoder, utterance)
            self.prompt, self.prompt_tokens = (
                synthesis.prompt_from_clip(network, clip),
                network.codes(clip.speech[None])[0],
            )
        self._transcript_features = self._features(transcript)

    def _features(self, piece: Piece) -> Tensor | None:
        return None if self._bert is None else self._bert(piece.mandarin, len(piece.phonemes))

    def _seed(self, piece: Piece, draw: int = 0) -> int:
        """It depends on the piece's own text, so that editing one piece changes no other."""
        return zlib.crc32(f"{self._delivery.sampling.seed} {draw} {piece.text}".encode(errors="replace"))

    def draw(self, pieces: Sequence[Piece], number: int = 0, limit: int | None = None) -> list[decoding.Decoded]:
        """Decode a batch once. By default a piece may last what the slowest speech needs, and 2 s more."""
        requests = []
        for piece in pieces:
            before, own = self._transcript_features, self._features(piece)
            features = None if before is None or own is None else torch.cat([before, own], 1)
            most = limit or min(int(TOKENS_A_SECOND * (len(piece.phonemes) / SLOWEST + 2)), decoding.MOST_TOKENS)
            draws = decoding.seeded_draws(self._seed(piece, number), self._gpt.shape.vocabulary)
            requests.append(
                decoding.Request(torch.cat([self._transcript.phonemes, piece.phonemes]), features, most, draws)
            )
        return decoding.decode(
            self._gpt, requests, self.prompt_tokens, self._delivery.sampler, self._network.size.codes
        )

    def tokens(self, pieces: Sequence[Piece]) -> list[decoding.Decoded]:
        """Draw again for each piece that fails, and keep its least bad draw."""
        best = self.draw(pieces)
        for number in range(1, _DRAWS if self._delivery.sampler.top_k > 1 else 1):
            if not (failed := [place for place, piece in enumerate(pieces) if _excess(piece, best[place])]):
                break
            for place, result in zip(failed, self.draw([pieces[place] for place in failed], number), strict=True):
                if _excess(pieces[place], result) < _excess(pieces[place], best[place]):
                    best[place] = result
        return best

    @torch.no_grad()
    def features(self, piece: Piece, tokens: Tensor) -> Tensor:
        style = self.prompt.style
        codes, text = tokens[None].to(style.device), piece.phonemes[None].to(style.device)
        return self._network.utterance(codes, text, style, self._delivery.sampling.speed)

    @torch.no_grad()
    def sounds(self, pieces: Sequence[Piece], render: Renderer) -> Iterator[Tensor]:
        """Yield each piece's samples as they are ready, with the pauses between them."""
        size, failures = self._delivery.batch_size, []
        results = chain.from_iterable(self.tokens(pieces[at : at + size]) for at in range(0, len(pieces), size))
        for number, (piece, result) in enumerate(zip(pieces, results, strict=True), 1):
            sampling = self._delivery.sampling._replace(seed=self._seed(piece))
            mel = synthesis.continue_from(self._network, self.prompt, self.features(piece, result.tokens), sampling)
            if not mel.isfinite().all():
                raise UserError(f"The sound of {_quoted(piece.text)} is not finite. The voice may be damaged.")
            if number > 1:
                yield torch.zeros(round(self._delivery.pause * render.rate))
            yield render(mel).cpu()
            rate = f"{pace(len(piece.phonemes), len(result.tokens)):.1f} phonemes a second"
            say(f"{number}/{len(pieces)}, {rate}: {_quoted(piece.text)}")
            if _excess(piece, result):
                fault = "never ended, and is cut off" if result.stop == "limit" else f"has {rate}"
                failures.append(f"piece {number}, {_quoted(piece.text)}, {fault}")
        for failure in failures:
            say(f"Warning: {failure}. Words may be missing or repeated. Reword it, or try another --seed.")


def _excess(piece: Piece, result: decoding.Decoded) -> float:
    """Return by what factor a draw is too short or too long for its text, or 0 if it is neither."""
    if result.stop == "limit":
        return float("inf")
    count, tokens = len(piece.phonemes), len(result.tokens)
    # A second of silence is not slowness, which matters for a piece of one word.
    factor = max(pace(count, tokens) / FASTEST, SLOWEST / pace(count, tokens - TOKENS_A_SECOND))
    return factor if factor > 1 else 0


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
