"""Speech to text with Whisper, through transformers, one clip at a time."""

from pathlib import Path
from typing import Any

import torch

from lit_tasks.errors import UserError, hub_failure
from lit_tasks.media.audio import read_audio
from lit_tasks.voice.encoder import quiet_transformers
from lit_tasks.weights import NO_REMOTE_CODE

_RATE = 16_000
# More than speech needs in any language. It ends the loops that Whisper sometimes falls into.
_TOKENS_A_SECOND, _SPARE_TOKENS = 16, 16


class Whisper:
    def __init__(self, name: str, device: torch.device) -> None:
        self._name = name
        self._model, self._processor = _load(name)
        self._model.to(device)
        settings = self._model.generation_config
        tokens = getattr(settings, "lang_to_id", {}) if getattr(settings, "is_multilingual", False) else {}
        self._languages: dict[str, int] = {token.strip("<|>"): number for token, number in tokens.items()}
        self._last: tuple[Path, Any, float] | None = None

    def stand_in_for(self, language: str) -> str:
        """Return the language that is asked for in place of this one. Only the newest models know Cantonese."""
        for code in (language, *["zh"] * (language == "yue")):
            if code in (self._languages or ["en"]):
                return code
        raise UserError(f"--transcribe {self._name} does not know the language '{language}'. Choose another model.")

    @torch.no_grad()
    def languages(self, clip: Path) -> dict[str, float]:
        """Return the probability of each language that the model knows."""
        if not self._languages:
            return {"en": 1.0}
        start = torch.tensor([[self._model.generation_config.decoder_start_token_id]], device=self._model.device)
        logits = self._model(encoder_outputs=self._encoded(clip)[0], decoder_input_ids=start).logits[0, 0]
        return dict(zip(self._languages, logits[list(self._languages.values())].softmax(0).tolist(), strict=True))

    @torch.no_grad()
    def __call__(self, clip: Path, language: str) -> str:
        code, (encoded, seconds) = self.stand_in_for(language), self._encoded(clip)
        options = {"language": f"<|{code}|>", "task": "transcribe"} if self._languages else {}
        most = min(int(_TOKENS_A_SECOND * seconds) + _SPARE_TOKENS, self._model.config.max_target_positions - 8)
        with quiet_transformers(self._name):
            tokens = self._model.generate(
                encoder_outputs=encoded, max_new_tokens=most, num_beams=1, return_timestamps=False, **options
            )
            text = self._processor.tokenizer.decode(tokens[0], skip_special_tokens=True)
        return " ".join(text.split())

    def _encoded(self, clip: Path) -> tuple[Any, float]:
        """The encoder is most of the work, and a clip may be asked for its language and then for its text."""
        if self._last is None or self._last[0] != clip:
            samples = read_audio(clip, _RATE)
            samples = samples / max(float(abs(samples).max()), 1e-6)  # Whisper does not even out levels by itself
            mel = self._processor.feature_extractor(samples, sampling_rate=_RATE, return_tensors="pt").input_features
            self._last = clip, self._model.get_encoder()(mel.to(self._model.device)), len(samples) / _RATE
        return self._last[1:]


def _load(name: str) -> tuple[Any, Any]:
    from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor

    advice = "It takes a Whisper model's hub name or folder in the format of transformers, such as openai/whisper-base."
    try:
        with quiet_transformers(name):
            if (kind := AutoConfig.from_pretrained(name, trust_remote_code=False).model_type) != "whisper":
                raise UserError(f"--transcribe {name} is a {kind} model. {advice}")
            model, report = WhisperForConditionalGeneration.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **NO_REMOTE_CODE
            )
            processor = WhisperProcessor.from_pretrained(name, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # the hub and a damaged folder can fail in any way
        raise UserError(f"--transcribe {name} could not be loaded ({hub_failure(error)}). {advice}") from error
    if missing := report["missing_keys"]:
        raise UserError(f"--transcribe {name} lacks {len(missing)} tensors, such as {min(missing)}.")
    if len(processor.tokenizer) <= model.config.eos_token_id:  # transformers makes up an empty one
        raise UserError(f"--transcribe {name} lacks its tokenizer's files, such as tokenizer.json.")
    return model.eval(), processor
