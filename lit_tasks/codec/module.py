"""`Codec`: its options, optimizers and steps, and its use on audio."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from torch import Tensor, nn

from lit_tasks.checkpoint import output_path, own_entry, read_any, task_from
from lit_tasks.codec import files
from lit_tasks.codec.formats import academicodec, encodec
from lit_tasks.codec.losses import CodecLoss
from lit_tasks.codec.metrics import MEANINGS, Validation, require_pesq
from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.codec.networks.discriminators import DiscriminatorConfig, make_discriminators, set_unit_gains
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.codec.networks.streaming import Stream
from lit_tasks.codec.options import Options
from lit_tasks.console import say
from lit_tasks.distributed import gather, rank_of_ranks
from lit_tasks.errors import UserError, check_choice
from lit_tasks.files import PathLike
from lit_tasks.options import from_hparams
from lit_tasks.task import Task
from lit_tasks.training.allocator import KeepFreedMemory
from lit_tasks.training.base import TaskCallback, of_kind, spare_training_loader
from lit_tasks.training.ema import EMA, EMAWeights
from lit_tasks.training.manual import ManualExtras, ManualOptimization, ManualSteps
from lit_tasks.training.schedule import RateSchedule
from lit_tasks.weights import weights_file

if TYPE_CHECKING:
    from schedule_model import LayeredModel

_SHAPE_OPTIONS = [field.name for field in dataclasses.fields(Architecture)]
_DISCRIMINATOR_OPTIONS = [field.name for field in dataclasses.fields(DiscriminatorConfig)]


class Codec(Task):
    """A SoundStream or EnCodec audio codec, trained as a GAN against STFT, period and scale discriminators.

    A batch is audio [B, 1, T] at `sample_rate`, alone, first in a tuple, or under "audio" in a dictionary.
    """

    default_datamodule = "datamodules.AudioFolderDataModule"
    prediction_writer = "callbacks.AudioPredictionWriter"
    report_sections = ("callbacks.report.listening.sections", "callbacks.report.codec.sections")
    fit_callbacks = ("callbacks.AudioLogger",)
    importers: ClassVar = {"AcademiCodec's weights": academicodec.read, "transformers' EnCodec": encodec.read}
    metric_meanings: ClassVar = MEANINGS
    export_formats = ("academicodec", "safetensors")
    baseline_name = "Noise of the same level"
    # Not fp16 unasked: a GAN's gradients span more than one loss scale covers.
    cuda_precision, cuda_fallback_precision, cuda_tuning = "bf16-mixed", None, True
    free_options = Task.free_options | {"init_from", "pesq"}
    inferred_options = frozenset(_SHAPE_OPTIONS + _DISCRIMINATOR_OPTIONS)

    def __init__(
        self,
        *,
        init_from: str | Path | None = None,
        sample_rate: int | None = None,
        ratios: list[int] | None = None,
        bandwidths: list[float] | None = None,
        width: int | None = None,
        latent_size: int | None = None,
        codebook_size: int | None = None,
        code_size: int | None = None,
        lstm_layers: int | None = None,
        causal: bool | None = None,
        padding: str | None = None,
        discriminator_width: int | None = None,
        stft_sizes: list[int] | None = None,
        periods: list[int] | None = None,
        scales: int | None = None,
        init: str = "gain",
        losses: str = "encodec",
        log_mel: bool = True,
        reconstruction_weight: float = 1.0,
        waveform_weight: float = 20.0,
        adversarial_weight: float = 0.1,
        feature_weight: float = 0.3,
        commit_weight: float = 0.03,
        balancer: bool = True,
        discriminator_start: int = 5000,
        quantizer_dropout: float | None = None,
        revive_below: float = 0.25,
        lr: float = 3e-4,
        betas: list[float] = [0.8, 0.99],  # noqa: B006 (copied at once; the parser wants a list)
        weight_decay: float = 0.01,
        lr_decay: float = 0.999,
        ramp_steps: int = 100,
        ema_decay: float | None = 0.99,
        pesq: bool = False,
        patience: int | None = None,
    ) -> None:
        """
        Args:
            init_from: Weights that start a new run and fix its sizes: a checkpoint, an AcademiCodec file, or a
                transformers EnCodec folder or hub name.
            sample_rate: In Hz; by default 24000.
            ratios: The decoder's upsampling factors, whose product is the hop; by default [8,5,4,2].
            bandwidths: The kbit/s to train at. The highest sets the number of codebooks. By default [1.5,3,6,12].
            width: Channels of the first layer; by default 32.
            latent_size: By default 512.
            codebook_size: Entries in each codebook; by default 1024.
            code_size: Factorise the codes: look them up by direction in so many dimensions, such as 8.
            lstm_layers: By default 2.
            causal: Let no output depend on later frames, for streaming.
            padding: "reflect", or "zeros", which is the default of a causal model.
            discriminator_width: By default 32.
            stft_sizes: One STFT discriminator each; by default [1024,2048,512,256,128].
            periods: One period discriminator each; by default [2,3,5,7,11].
            scales: The number of scale discriminators; by default 3.
            init: "gain" keeps the signal's size through the layers. "pytorch" is AcademiCodec's start.
            losses: AcademiCodec's "encodec" or "soundstream" terms.
            log_mel: Use L1 on log-mel at three scales, in the place of AcademiCodec's mel terms.
            reconstruction_weight: The weight of the waveform and mel terms together.
            waveform_weight: The weight of the waveform's squared error beside the mel terms.
            adversarial_weight: The weight of the generator's and the discriminators' hinge losses; 0 for none.
            feature_weight: The weight of feature matching.
            commit_weight: The weight of the commitment loss.
            balancer: Scale the adversarial and feature gradients to the reconstruction's size before weighting them.
            discriminator_start: The first step, counted from 1, that trains the discriminators.
            quantizer_dropout: The share of examples that use a random number of codebooks, while the rest use all.
                By default each step draws one of `bandwidths`.
            revive_below: Move an entry whose use falls under this share of the mean; 0 never does.
            lr: The learning rate of both optimizers.
            betas: AdamW's.
            weight_decay: AdamW's.
            lr_decay: Multiplies the learning rate after each epoch.
            ramp_steps: The steps over which the learning rate rises at first.
            ema_decay: Validate and save an EMA of the generator's weights, with this decay.
            pesq: Score wide-band PESQ too.
            patience: Stop after this many epochs without a better validation score.
        """
        super().__init__(patience)
        from_hparams(Options, self.hparams)
        self.automatic_optimization = False
        self.ema = EMAWeights(self, "generator.")
        self._blueprint: dict[str, Any] | None = None
        self._validations: dict[int, Validation] = {}
        self.generator: SEANet
        self.discriminators: nn.ModuleDict
        # A checkpoint may yet replace the weights of `init_from`, which by then may be gone.
        if init_from is None:
            self.rebuild({"padding": "zeros" if causal else "reflect"} | self._asked)

    @property
    def options(self) -> Options:
        """The training options as `hparams` has them now, checked."""
        return from_hparams(Options, self.hparams)

    @property
    def _asked(self) -> dict[str, Any]:
        return {name: self.hparams[name] for name in self.inferred_options if self.hparams[name] is not None}

    @property
    def monitor(self) -> str:
        return "val/mel_distance"

    @property
    def headline_metrics(self) -> list[str]:
        return ["mel_distance", "stoi", *["pesq"] * self.options.pesq, "si_snr", "codebook_usage"]

    @property
    def curve_metrics(self) -> list[str]:
        training = [f"{name}_loss" for name in ("reconstruction", "commit", "adversarial", "feature", "discriminator")]
        return ["mel_distance", "stoi", "codebook_usage", *training]

    @property
    def blueprint(self) -> dict[str, Any] | None:
        return self._blueprint

    def rebuild(self, blueprint: dict[str, Any]) -> None:
        shape = Architecture(**{name: blueprint[name] for name in _SHAPE_OPTIONS if name in blueprint})
        self.discriminator_config = DiscriminatorConfig(
            **{name: blueprint[name] for name in _DISCRIMINATOR_OPTIONS if name in blueprint}
        )
        self._blueprint = json.loads(
            json.dumps(dataclasses.asdict(shape) | dataclasses.asdict(self.discriminator_config))
        )
        self.generator, self.discriminators = SEANet(shape), make_discriminators(self.discriminator_config)
        self.objective = CodecLoss(shape.sample_rate, self.options)
        if self.options.init == "gain":
            self.generator.set_unit_gains()
            set_unit_gains(self.discriminators)
        self.to(self.device).train(self.training)

    def built(self) -> SEANet:
        """Return the generator, reading `init_from` if nothing has built it yet."""
        if self._blueprint is None:
            self._inherit(self.hparams["init_from"])
        return self.generator

    def _inherit(self, name: str) -> None:
        rate = {"sample_rate": self._asked["sample_rate"]} if "sample_rate" in self._asked else {}
        source = task_from(read_any(weights_file(name, ("config.json",)), self.importers, **rate)[0])
        if not isinstance(source, Codec):
            raise UserError(f"{name} holds a {type(source).__name__}, not a Codec.")
        found = source.blueprint or {}
        for option in _SHAPE_OPTIONS:
            if option != "bandwidths" and self._asked.get(option, found[option]) != found[option]:
                raise UserError(
                    f"--model.{option} is {self._asked[option]} here and {found[option]} in --model.init_from {name}. "
                    "Leave it unset, or set it to null."
                )
        self.rebuild(found | self._asked)
        self.generator.load_state_dict(source.generator.state_dict(), strict=False)  # the codebooks' number may differ
        if self.discriminator_config == source.discriminator_config:
            self.discriminators.load_state_dict(source.discriminators.state_dict())
        say(f"Starting from the weights of {name}.")

    @property
    def input_spec(self) -> dict[str, Any]:
        return {"sample_rate": self.sample_rate}

    def adapt_to(self, info: Mapping[str, Any]) -> None:
        super().adapt_to(info)
        self.built()

    def training_callbacks(self) -> list[TaskCallback]:
        return [ManualOptimization(), *super().training_callbacks(), EMA(), KeepFreedMemory(), ManualExtras()]

    def setup(self, stage: str) -> None:
        self.built()
        self.objective.options = self.options
        if self.options.pesq:
            require_pesq()

    def configure_optimizers(self) -> Any:
        """One for the generator, with any parameters that a subclass adds, and one for the discriminators."""
        optimizers = self._optimizers_for(self.generator, self.discriminators)
        known = {*self.generator.parameters(), *self.discriminators.parameters()}
        if added := [parameter for parameter in self.parameters() if parameter not in known]:
            optimizers[0].add_param_group({"params": added})
        if of_kind(self.trainer, LearningRateFinder, StochasticWeightAveraging):  # these take a single optimizer
            optimizers[0].add_param_group({"params": list(self.discriminators.parameters())})
            del optimizers[1]
        return [RateSchedule(optimizer, self, self._rate).every_step() for optimizer in optimizers]

    def _optimizers_for(self, *parts: nn.Module) -> list[torch.optim.Optimizer]:
        options, (first, second) = self.options, self.options.betas
        return [
            torch.optim.AdamW(part.parameters(), options.lr, (first, second), 1e-8, options.weight_decay, fused=True)
            for part in parts
        ]

    def _rate(self, epoch: int, batch_idx: int) -> float:
        return self.options.lr * self.options.rate_factor(self.global_step, epoch)

    def on_train_start(self) -> None:
        self.train()
        trainer, random = self.trainer, torch.Generator().manual_seed(0)
        batches_a_step = trainer.world_size * int(min(trainer.accumulate_grad_batches, trainer.num_training_batches))
        self.generator.start(self._first_batches(random), random, batches_a_step, new_run=self.global_step == 0)

    def _first_batches(self, random: torch.Generator) -> Iterator[Tensor]:
        """Yield training audio without end. Each repeat is shifted, which gives the encoder new frames."""
        for batch in itertools.cycle(spare_training_loader(self.trainer)):
            audio = self._training_audio(batch).to(self.device)
            yield audio.roll(int(torch.randint(audio.shape[-1], (), generator=random)), -1)

    def _training_audio(self, batch: Any) -> Tensor:
        audio, config = _audio_of(batch), self.discriminator_config
        if audio.shape[-1] < (needed := max((*config.stft_sizes, *config.periods), default=1)):
            raise UserError(
                f"The discriminators need segments of {needed} samples, and these have {audio.shape[-1]}. "
                f"Raise --data.segment_seconds to {needed / self.sample_rate + 0.005:.2f}."
            )
        return audio

    def _draw_codebooks(self, examples: int) -> tuple[int, Tensor | None]:
        """Return how many codebooks this step runs, the same on every rank, and how many each example keeps."""
        shape, dropout = self.generator.shape, self.hparams["quantizer_dropout"]
        if dropout is None:
            drawn = np.random.default_rng(self.global_step).choice(shape.bandwidths)
            return shape.codebooks_at(drawn), None
        fewer = torch.randint(1, shape.codebooks + 1, (examples,), device=self.device)
        return shape.codebooks, torch.where(torch.rand(examples, device=self.device) < dropout, fewer, shape.codebooks)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        real, step, steps = self._training_audio(batch), self.global_step + 1, ManualSteps(self)
        self.objective.options = options = self.options
        fake, commit = self.generator(real, *self._draw_codebooks(len(real)))
        losses = self.objective(self.discriminators, real, fake, commit, step, steps.loss_scale())
        self.track(losses.metrics | {"codebook_perplexity": self.generator.perplexity()}, len(real))
        if steps.backward(losses.proxy, batch_idx):
            if step == options.discriminator_start > 1 and options.is_adversarial(step):
                say(f"Step {step}: the warm-up is over, and the discriminators train from here on.")
            steps.step()
            self.after_step()
        return losses.metrics["loss"]

    def after_step(self) -> None:
        self.generator.after_step(self.hparams["revive_below"])

    def on_validation_start(self) -> None:
        self._validations = {}
        if self.scoring:  # the codebooks get their entries only when training starts
            self.generator.require_started(self.generator.shape.codebooks)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        clips = _audio_of(batch).split(1)
        if not self.scoring:
            return
        if dataloader_idx not in self._validations:
            self._validations[dataloader_idx] = Validation(self.generator, self.objective, self.hparams["pesq"])
        validation, named = self._validations[dataloader_idx], isinstance(batch, dict) and {"index", "name"} <= {*batch}
        for row, audio in enumerate(clips):
            key = (int(batch["index"][row]), 0) if named else (len(validation), rank_of_ranks()[0])
            with torch.autocast(audio.device.type, enabled=False):  # the scores are those of `encode` and `decode`
                validation.add(key, batch["name"][row] if named else f"Clip {len(validation) + 1}", audio)

    def on_validation_epoch_end(self) -> None:
        validations, self._validations, options = self._validations, {}, self.options
        for place in sorted(set().union(*gather(set(validations)))):
            validation = validations.get(place) or Validation(self.generator, self.objective, options.pesq)
            metrics, details, review = validation.results("test" if self.trainer.testing else "val")
            loss = (
                options.reconstruction_weight * metrics["reconstruction_loss"]
                + options.commit_weight * metrics["commit_loss"]
            )
            self.record({"loss": loss} | metrics, details, review, place)

    on_test_start, test_step, on_test_epoch_end = on_validation_start, validation_step, on_validation_epoch_end

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Return the batch's audio as all the codebooks reconstruct it."""
        return self(_audio_of(batch))

    def predicted_audio(self, outputs: Tensor) -> tuple[Tensor, int]:
        return outputs[0, 0], self.sample_rate

    @property
    def sample_rate(self) -> int:
        """The rate, in Hz, of the audio that `encode` takes and `decode` gives."""
        return self.built().shape.sample_rate

    @property
    def bandwidths(self) -> list[float]:
        """The kbit/s that the codec is trained and scored at."""
        shape = self.built().shape
        return [shape.kbps(codebooks) for codebooks in shape.levels]

    def stream_encoder(self, bandwidth: float | None = None) -> Stream:
        """Open a stream whose `push` takes audio [B, 1, samples] and returns codes [B, codebooks, frames]."""
        return self.built().stream_encoder(self.built().shape.codebooks_at(bandwidth))

    def stream_decoder(self) -> Stream:
        """Open a stream whose `push` takes codes and returns audio."""
        return self.built().stream_decoder()

    def encode(self, audio: Tensor, bandwidth: float | None = None) -> Tensor:
        """Turn audio [B, 1, T] into codes [B, codebooks, frames], by default with all codebooks."""
        return self.built().encode(audio, self.built().shape.codebooks_at(bandwidth))

    def decode(self, codes: Tensor, length: int | None = None) -> Tensor:
        """Turn codes into audio [B, 1, length]. Without a length, it is a whole number of hops."""
        audio = self.built().decode(codes)
        if length is not None and not 0 <= length <= audio.shape[-1]:
            raise UserError(f"The length is {length}, and these codes hold {audio.shape[-1]} samples.")
        return audio[..., :length]

    def forward(self, audio: Tensor, bandwidth: float | None = None) -> Tensor:
        """Return what is left of audio [B, 1, T] after coding. It carries no gradient."""
        return self.decode(self.encode(audio, bandwidth), audio.shape[-1])

    def encode_files(
        self, input: PathLike, output: PathLike, bandwidth: float | None = None, format: str | None = None
    ) -> list[Path]:
        """Do what `lightning encode` does, and return the files written."""
        return files.encode_files(self.built(), Path(input), output_path(output), bandwidth, format)

    def decode_files(
        self, input: PathLike, output: PathLike, bandwidth: float | None = None, sample_rate: int | None = None
    ) -> list[Path]:
        """Do what `lightning decode` does, and return the files written."""
        return files.decode_files(self.built(), Path(input), output_path(output), bandwidth, sample_rate)

    def export(self, format: str, output: Path, checkpoint: Path | None = None, plain_keys: bool = False) -> list[Path]:
        check_choice("format", format, self.export_formats)
        self.built().require_started(1)
        if format == "academicodec":
            networks = academicodec.Networks(self.generator, self.discriminators, self.discriminator_config)
            return academicodec.write(networks, self.options, output_path(output), checkpoint, plain_keys)
        if plain_keys:
            raise UserError("--plain_keys applies only to the format academicodec.")
        return encodec.write(self.generator, output_path(output), checkpoint)

    def layered(self, micro_batch_size: int, length: int | None = None) -> "LayeredModel":
        """Return the generator as a chain of layers, with `length` samples of noise, for `schedule_model.profile`."""
        from lit_tasks.codec.layered import layered

        return layered(self.built(), self.objective, micro_batch_size, length)

    def options_in(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        entry = own_entry(checkpoint)
        # An imported file held no settings, so the user's contradict nothing but its sizes.
        saved = {} if entry.get("imported") else super().options_in(checkpoint)
        return saved | {name: value for name, value in entry["blueprint"].items() if saved.get(name) is None}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.fitting and own_entry(checkpoint).get("imported"):
            # Adam's moments come from the file. The rest of the optimizers' state follows from this run's options.
            optimizers = self._optimizers_for(self.generator, self.discriminators)
            for saved, fresh in zip(checkpoint["optimizer_states"], optimizers, strict=True):
                saved["param_groups"] = fresh.state_dict()["param_groups"]


def _audio_of(batch: Any) -> Tensor:
    audio = batch.get("audio") if isinstance(batch, dict) else batch[0] if isinstance(batch, list | tuple) else batch
    if not (isinstance(audio, Tensor) and audio.ndim == 3 and audio.shape[1] == 1 and audio.is_floating_point()):
        found = f"{audio.dtype} {list(audio.shape)}" if isinstance(audio, Tensor) else f"a {type(audio).__name__}"
        raise UserError(
            f"A codec's batch is float audio of the shape [batch, 1, samples], not {found}. "
            "datamodules.AudioFolderDataModule makes such batches."
        )
    return audio.float()
