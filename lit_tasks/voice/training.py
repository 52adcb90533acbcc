"""`VoiceLoRA`: the steps of training, validation and prediction."""

import os
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torchaudio
from torch import Tensor

from lit_tasks.checkpoint import own_entry
from lit_tasks.distributed import gather, whole
from lit_tasks.errors import UserError
from lit_tasks.media.audio import fitted, length_at
from lit_tasks.media.listening import LISTEN, comparison
from lit_tasks.training import private
from lit_tasks.training.allocator import keep_freed_memory, release_freed_memory
from lit_tasks.voice import flow, synthesis
from lit_tasks.voice.batches import Batch, Clip, analyse, collate
from lit_tasks.voice.encoder import SpeechEncoder
from lit_tasks.voice.synthesis import Sampling, Utterance
from lit_tasks.voice.task import VoiceTask
from lit_tasks.voice.versions import STORED_RATE
from lit_tasks.voice.vocoding import Renderer

_CLIPS_HEARD = 2
_FRAMES_HEARD = 800


class _Result(NamedTuple):
    metrics: dict[str, float]
    sound: Tensor | None


class VoiceLoRA(VoiceTask):
    """Fine-tunes the second stage of GPT-SoVITS v3 or v4, by conditional flow matching."""

    _coin_seed = 0

    @property
    def headline_metrics(self) -> list[str]:
        return ["loss", "mel_distance"]

    @property
    def curve_metrics(self) -> list[str]:
        # Validation has no shortcut steps, whose loss is far smaller, so flow_loss is its counterpart in training.
        return ["loss", "flow_loss", "shortcut_loss", "mel_distance"]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._results: dict[int, dict[str, Any]] = {}
        self._baselines: dict[int, _Result] = {}
        self._plain_sounds: dict[int, dict[str, Tensor]] = {}
        self._prompt: synthesis.Prompt | None = None
        if stage == "predict" or self.hparams["val_samples"]:
            self._render = Renderer(self.version, self.hparams["vocoder"], self.hparams["base"])
        if stage == "fit":
            self._coin_seed, self.progress = int(os.environ.get("PL_GLOBAL_SEED", 0)), [0, 0]

    def own_state(self) -> dict[str, Any]:
        return super().own_state() | {"coin_seed": self._coin_seed}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._coin_seed = own_entry(checkpoint)["coin_seed"]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        options = self.hparams
        optimizer = torch.optim.AdamW(trained, options["lr"], (0.8, 0.99), 1e-9, options["weight_decay"], fused=True)
        private.unscale_before_stepping(optimizer)
        return optimizer

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.device.type == "cpu":
            keep_freed_memory()
        self.train()  # a task that was loaded is in eval mode, and Lightning leaves it so

    def on_train_end(self) -> None:
        super().on_train_end()
        release_freed_memory()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        # A function of the epoch alone, so that no resume can apply the decay twice.
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self.hparams["lr"] * self.hparams["lr_decay"] ** (self.current_epoch + 1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        # Every rank takes the same branch, or the quicker ones would wait.
        coin = np.random.default_rng([self._coin_seed, self.current_epoch, batch_idx]).random()
        shortcut = coin < flow.SHORTCUT_SHARE
        features, mel = self.network(batch)
        loss = self._attempt(batch, features, mel, flow.random_draws(mel, shortcut)).loss()
        metrics = {"loss": loss, "shortcut_loss" if shortcut else "flow_loss": loss}
        if self.hparams["base"] is None:
            metrics["guide_loss"] = flow.guide_loss(features, mel, batch.mel_lengths)
            loss = loss + metrics["guide_loss"]
        self.track(metrics, len(batch.frames))
        return loss

    def _attempt(self, batch: Batch, features: Tensor, mel: Tensor, draws: flow.Draws) -> flow.Attempt:
        return flow.attempt(self.network.velocity, features, mel, batch.mel_lengths, batch.frames, draws)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.progress = [self.current_epoch + 1, self.global_step + 1]
        if (self.global_step + 1) % private.logging_interval(self.trainer) == 0:
            group = optimizer.param_groups[0]
            norm = torch.nn.utils.get_total_norm([each.grad for each in group["params"] if each.grad is not None])
            norm = whole(norm)
            self.log_dict({"train/grad_norm": norm, "train/lr": norm.new_full((), group["lr"])}, on_epoch=False)

    def _sampling(self, seed: int, speed: float = 1.0) -> Sampling:
        return Sampling(self.hparams["sample_steps"] or self.version.steps, self.hparams["guidance"], speed, seed)

    def validation_step(self, item: dict[str, Any], batch_idx: int) -> None:
        """Score one clip alone, since padding would change its result."""
        index, result = item["index"], self._score(item)
        if index not in self._baselines:
            self._baselines[index] = self._baseline(item)
        baseline, heard = self._baselines[index], None
        if result.sound is not None:
            others = {} if baseline.sound is None else {"Base model": baseline.sound}
            sounds = self._without_the_network(item) | others | {"Tuned model": result.sound}
            heard = comparison(item["name"], self._render.rate, sounds)
        self._results[index] = {"scores": result.metrics, "baseline": baseline.metrics, "heard": heard}

    test_step = validation_step

    def _reference_clip(self) -> Clip:
        assert self._reference is not None
        pcm, speech, text = (self._reference[key] for key in ("pcm", "speech", "text"))
        with torch.autocast("cpu", enabled=False):
            return Clip(**analyse(pcm.cpu().numpy(), speech, self.version), text=text).to(self.device)

    def _fixed_attempt(self, item: dict[str, Any]) -> flow.Attempt:
        batch = collate([item["clip"]] * self.hparams["val_draws"], self.version)
        batch = self.transfer_batch_to_device(batch, self.device, 0)
        features, mel = self.network(batch)
        return self._attempt(batch, features, mel, flow.fixed_draws(mel, item["seed"]))

    def _score(self, item: dict[str, Any]) -> _Result:
        metrics, clip = {"loss": float(self._fixed_attempt(item).loss())}, item["clip"]
        if item["index"] >= self.hparams["val_samples"]:
            return _Result(metrics, None)
        mel = synthesis.resynthesise(self.network, self._reference_clip(), clip, self._sampling(item["seed"]))
        metrics["mel_distance"] = mel_distance(mel, clip.mel)
        audible = item["index"] < _CLIPS_HEARD and bool(mel.isfinite().all())
        return _Result(metrics, self._render(mel[:, :_FRAMES_HEARD]) if audible else None)

    def _baseline(self, item: dict[str, Any]) -> _Result:
        if self.adapts:
            with self.as_base():
                return self._score(item)
        # With no base, the measure is a flow that stands still, and the reference's average spectrum.
        attempt, mel = self._fixed_attempt(item), item["clip"].mel
        metrics = {"loss": float(attempt._replace(prediction=torch.zeros_like(attempt.target)).loss())}
        if item["index"] < self.hparams["val_samples"]:
            metrics["mel_distance"] = mel_distance(self._reference_clip().mel.mean(1, True).expand_as(mel), mel)
        return _Result(metrics, None)

    def _without_the_network(self, item: dict[str, Any]) -> dict[str, Tensor]:
        """The recording, and its own mel made audible, which is the best that any tuning could sound."""
        if item["index"] not in self._plain_sounds:
            alone, rate = self._render(item["clip"].mel[:, :_FRAMES_HEARD]), self._render.rate
            with torch.autocast("cpu", enabled=False):
                recording = torchaudio.functional.resample(item["pcm"].cpu() / 32768, STORED_RATE, rate)
            label = f"{self._render.name[0].upper()}{self._render.name[1:]} alone"
            self._plain_sounds[item["index"]] = {"Recording": recording[: len(alone)], label: alone}
        return self._plain_sounds[item["index"]]

    def on_validation_epoch_end(self) -> None:
        merged = {index: result for rank in gather(self._results) for index, result in rank.items()}
        results, self._results = [merged[index] for index in sorted(merged)], {}

        def means(role: str) -> dict[str, float]:
            names = results[0][role]
            return {name: fmean(each[role][name] for each in results if name in each[role]) for name in names}

        baseline = {f"baseline/{name}": value for name, value in means("baseline").items()}
        self.record(means("scores"), baseline, {LISTEN: [each["heard"] for each in results if each["heard"]]})

    on_test_epoch_end = on_validation_epoch_end

    def on_predict_start(self) -> None:
        self._encoder = SpeechEncoder(self.hparams["encoder"] or self._encoder_used["name"], self.device)
        if self._encoder.width != (width := self.network.size.unit_width):
            raise UserError(f"--model.encoder gives {self._encoder.width} channels, and the network takes {width}.")
        self._warn_of_encoder(self._encoder_used, self._encoder.identity)

    def predict_step(self, item: dict[str, Any], batch_idx: int) -> dict[str, Any]:
        """Return the recording in the tuned voice, as `audio` [samples] and its `rate`."""
        if self._prompt is None:
            reference = item["reference"] or self._training_reference()
            self._prompt = synthesis.prompt_from_recording(self.network, self._encoder, reference)
        speed, rate, target = self.hparams["speed"], self._render.rate, item["target"]
        sampling = self._sampling(int(os.environ.get("PL_GLOBAL_SEED", 0)), speed)
        mel = synthesis.convert(self.network, self._encoder, self._prompt, target, sampling)
        if not mel.isfinite().all():
            raise UserError(f"The result for {item['name']} is not finite. Try --trainer.precision 32-true.")
        length = length_at(round(len(target.wave) / speed), STORED_RATE, rate)
        return {"audio": torch.from_numpy(fitted(self._render(mel).numpy(), length)), "rate": rate}

    def _training_reference(self) -> Utterance:
        if self._reference is None:
            raise UserError("An imported voice has no clip of its own. Give 3 to 10 s of it as --data.reference.")
        return Utterance(self._reference["pcm"] / 32768, self._reference["text"])


def mel_distance(first: Tensor, second: Tensor) -> float:
    """The mean absolute difference of two normalised mels, in natural-log units."""
    frames = min(first.shape[1], second.shape[1])
    return 7 * float((first[:, :frames] - second[:, :frames]).abs().mean())
