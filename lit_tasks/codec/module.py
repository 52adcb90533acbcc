"""`Codec`: its options, optimizers and steps, and its use on audio."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging
from torch import Tensor, nn

from lit_tasks.checkpoint import own_entry, read_any
from lit_tasks.codec import blueprint as blueprints
from lit_tasks.codec import decoding, encoding, tuning
from lit_tasks.codec.formats import academicodec, published
from lit_tasks.codec.losses import CodecLoss
from lit_tasks.codec.metrics import MEANINGS, Validation, require_pesq
from lit_tasks.codec.networks.base import CodecNetwork
from lit_tasks.codec.networks.discriminators import make_discriminators, set_unit_gains
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.codec.networks.streaming import Stream
from lit_tasks.codec.options import DEFAULTS, TUNING_LR, Options
from lit_tasks.console import say
from lit_tasks.distributed import gather, rank_of_ranks
from lit_tasks.errors import UserError, check_choice, listed
from lit_tasks.files import PathLike, output_path
from lit_tasks.options import from_hparams
from lit_tasks.task import Metrics, Task
from lit_tasks.training.allocator import KeepFreedMemory
from lit_tasks.training.base import TaskCallback, of_kind, spare_training_loader
from lit_tasks.training.ema import EMA, EMAWeights
from lit_tasks.training.manual import ManualExtras, ManualOptimization, ManualSteps
from lit_tasks.training.schedule import RateSchedule
from lit_tasks.weights import weights_file

if TYPE_CHECKING:
    from schedule_model import LayeredModel

_SIZES = blueprints.SHAPE_OPTIONS + blueprints.DISCRIMINATOR_OPTIONS


class Codec(Task):
    """A SoundStream, EnCodec, Mimi or DAC codec, trained as a GAN against STFT, period and scale discriminators.

    A batch is audio [B, channels, T] at `sample_rate`, alone, first in a tuple, or under "audio" in a dictionary.
    """

    default_datamodule = "datamodules.AudioFolderDataModule"
    prediction_writer = "callbacks.AudioPredictionWriter"
    report_sections = ("callbacks.report.listening.sections", "callbacks.report.codec.sections")
    fit_callbacks = ("callbacks.AudioLogger",)
    importers: ClassVar = {"AcademiCodec's weights": academicodec.read, "transformers' codecs": published.read}
    metric_meanings: ClassVar = MEANINGS
    export_formats = ("academicodec", "safetensors")
    # Not fp16 unasked: a GAN's gradients span more than one loss scale covers.
    cuda_precision, cuda_fallback_precision, cuda_tuning = "bf16-mixed", None, True
    free_options = Task.free_options | {"init_from", "pesq"}
    inferred_options = frozenset([*_SIZES, *DEFAULTS])
    handed_back = (*Task.handed_back, "_start", "_earlier_names")

    def __init__(
        self,
        *,
        init_from: str | Path | None = None,
        mode: str | None = None,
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
        commit_weight: float | None = None,
        balancer: bool = True,
        discriminator_start: int = 5000,
        quantizer_dropout: float | None = None,
        revive_below: float = 0.25,
        lr: float | None = None,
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
            init_from: Weights that start a new run and fix its sizes: a checkpoint, an AcademiCodec file, or the
                folder or hub name of transformers' Mimi, DAC or EnCodec.
            mode: "decoder" trains that alone, and so keeps every token; "all" trains the encoder too. By default
                "decoder" for Mimi and DAC.
            sample_rate: In Hz; by default 24000.
            ratios: The decoder's upsampling factors, whose product is the hop; by default [8,5,4,2].
            bandwidths: The kbit/s to train at. The highest sets the number of codebooks, unless the
                model is published or keeps its tokens. By default [1.5,3,6,12].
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
            commit_weight: The weight of the commitment loss; by default 0.03, and 1 for DAC, which weights its own.
            balancer: Scale the adversarial and feature gradients to the reconstruction's size before weighting them.
            discriminator_start: The first step, counted from 1, that trains the discriminators.
            quantizer_dropout: The share of examples that use a random number of codebooks, while the rest use all.
                By default each step draws one of `bandwidths`.
            revive_below: Move an entry whose use falls under this share of the mean; 0 never does.
            lr: The learning rate of both optimizers; by default 3e-4, and 2e-5 from trained weights.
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
        # The options that were left unset, and what they have been given.
        self._defaults: dict[str, Any] = {name: None for name in DEFAULTS if self.hparams[name] is None}
        # The fingerprint of each model that this one was tuned from, by its name in bitstreams of version 1.
        self._earlier_names: dict[str, str] = {}
        self._imported = self._froze = self.scores_start = False
        self.generator: CodecNetwork
        self.discriminators: nn.ModuleDict
        # A checkpoint may yet replace the weights of `init_from`, which by then may be gone.
        if init_from is None:
            self.rebuild({"padding": "zeros" if causal else "reflect", "fixed_codebooks": None} | self._asked)

    def forget_run(self) -> None:
        super().forget_run()
        # A fine-tune's validation before its first step: its "scores", and its "clips".
        self._start: dict[str, Any] = {}

    @property
    def options(self) -> Options:
        """The training options as `hparams` has them now, checked."""
        return from_hparams(Options, self.hparams)

    @property
    def _asked(self) -> dict[str, Any]:
        return {name: self.hparams[name] for name in _SIZES if self.hparams[name] is not None}

    @property
    def monitor(self) -> str:
        # A run of the first release goes on with the metric that it began with.
        scored = self.history[0] if self.history else self.last_metrics
        begun = "val/mel_distance" in scored and "val/mel_distance_in_band" not in scored
        return "val/mel_distance" if begun else "val/mel_distance_in_band"

    @property
    def headline_metrics(self) -> list[str]:
        quality = ["mel_distance", "mel_distance_in_band", "stoi", *["pesq"] * self.options.pesq, "si_snr"]
        return [*quality, "codebook_usage", *["tokens_changed"] * self._against_start]

    @property
    def curve_metrics(self) -> list[str]:
        training = [f"{name}_loss" for name in ("reconstruction", "commit", "adversarial", "feature", "discriminator")]
        changed = ["tokens_changed"] * (self.options.mode == "all")
        return [self.monitor.removeprefix("val/"), "stoi", "pesq", "codebook_usage", *changed, *training]

    @property
    def start_scores(self) -> Metrics:
        return self._start.get("scores", {})

    @property
    def _against_start(self) -> bool:
        return bool(self.best and self.best["review"].get("against_start"))

    @property
    def baseline_name(self) -> str:  # type: ignore[override]
        return "Starting model" if self._against_start else "Noise of the same level"

    @property
    def baseline_phrase(self) -> str:  # type: ignore[override]
        return "the starting model" if self._against_start else Task.baseline_phrase

    def warnings_about(self, scores: Metrics, review: dict[str, Any], stage: str) -> list[str]:
        return tuning.verdicts(self, scores, review)

    @property
    def blueprint(self) -> dict[str, Any] | None:
        return self._blueprint

    def rebuild(self, blueprint: dict[str, Any]) -> None:
        self.generator = blueprints.generator_of(blueprints.upgraded(blueprint))
        self.discriminator_config = blueprints.discriminators_of(blueprint)
        self.discriminators = make_discriminators(self.discriminator_config)
        self._blueprint, self._froze = blueprints.blueprint_of(self.generator, self.discriminator_config), False
        tuned = {} if self.hparams["init_from"] is None else {"lr": TUNING_LR}
        self._fill_defaults(DEFAULTS | tuned | dict(self.generator.defaults))
        self.objective = CodecLoss(self.generator.shape.sample_rate, self.options)
        if self.options.init == "gain":
            if isinstance(self.generator, SEANet):
                self.generator.set_unit_gains()
            set_unit_gains(self.discriminators)
        self.to(self.device).train(self.training)

    @property
    def _unset(self) -> list[str]:
        return [name for name, value in self._defaults.items() if self.hparams[name] == value]

    def _fill_defaults(self, values: Mapping[str, Any]) -> None:
        for name in self._unset:
            self.hparams[name] = self._defaults[name] = values[name]
        # Only a change of mode touches `requires_grad`, which a user or a callback may have set.
        if self._froze != (frozen := self.hparams["mode"] == "decoder"):
            for part in self.generator.token_parts():
                part.requires_grad_(not frozen)
            self._froze = frozen

    def built(self) -> CodecNetwork:
        """Return the generator, reading `init_from` if nothing has built it yet."""
        if self._blueprint is None:
            self._inherit(self.hparams["init_from"])
        return self.generator

    def _inherit(self, name: str) -> None:
        unstored = {option: self._asked[option] for option in ("sample_rate", "causal") if option in self._asked}
        source = read_any(weights_file(name, ("config.json",)), self.importers, **unstored)[0]
        entry = own_entry(source, name)
        if "bandwidths" not in entry["blueprint"]:
            raise UserError(f"{name} holds a {entry['class_path'].rpartition('.')[2]}, not a Codec.")
        found = blueprints.upgraded(entry["blueprint"])
        self.rebuild(self._changed(found, self._asked, f"--model.init_from {name}"))
        self.load_state_dict(self._weights_from(source["state_dict"], found, name))
        self._earlier_names = dict(entry.get("earlier_names", {}))
        say(f"Starting from the weights of {name}.")

    def _changed(self, found: dict[str, Any], asked: dict[str, Any], source: str) -> dict[str, Any]:
        return blueprints.with_options(found, asked, self.hparams["mode"] == "decoder", source)

    def _weights_from(self, weights: dict[str, Any], found: dict[str, Any], source: str) -> dict[str, Any]:
        """Take what fits of another codec's weights. Its discriminators, and its number of codebooks, may differ."""
        same = self.discriminator_config == blueprints.discriminators_of(found)
        own, parts = self.state_dict(), ("generator.", *["discriminators."] * same)
        taken = {key: weights[key] for key in own if key.startswith(parts) and key in weights}
        added = "generator.quantizer.layers." if isinstance(self.generator, SEANet) else ()
        lacking = [key for key in own if key.startswith(parts) and key not in taken and not key.startswith(added)]
        if wrong := lacking or [key for key, value in taken.items() if value.shape != own[key].shape]:
            raise UserError(f"The weights of {source} do not fit its network: {listed(wrong, 3)}.")
        return own | taken

    @property
    def input_spec(self) -> dict[str, Any]:
        return {"sample_rate": self.sample_rate, "channels": self.channels}

    def adapt_to(self, info: Mapping[str, Any]) -> None:
        super().adapt_to(info)
        self.built()

    def training_callbacks(self) -> list[TaskCallback]:
        own = [EMA(), tuning.ScoreStart(), KeepFreedMemory(), ManualExtras()]
        return [ManualOptimization(), *super().training_callbacks(), *own]

    def setup(self, stage: str) -> None:
        self.built()
        self.objective.options = self.options
        if self.options.pesq:
            require_pesq()

    def configure_optimizers(self) -> Any:
        """One for the generator, with any parameters that a subclass adds, and one for the discriminators."""
        optimizers = self._own_optimizers()
        known = {*self.generator.parameters(), *self.discriminators.parameters()}
        if added := [parameter for parameter in self.parameters() if parameter not in known]:
            optimizers[0].add_param_group({"params": added})
        if of_kind(self.trainer, LearningRateFinder, StochasticWeightAveraging):  # these take a single optimizer
            optimizers[0].add_param_group({"params": list(self.discriminators.parameters())})
            del optimizers[1]
        return [RateSchedule(optimizer, self, self._rate).every_step() for optimizer in optimizers]

    def _own_optimizers(self) -> list[torch.optim.Optimizer]:
        options, (first, second) = self.options, self.options.betas
        sides: list[Any] = [self.generator.parameter_groups(), self.discriminators.parameters()]
        return [
            torch.optim.AdamW(side, options.lr, (first, second), 1e-8, options.weight_decay, fused=True)
            for side in sides
        ]

    def _rate(self, epoch: int, batch_idx: int) -> float:
        return self.options.lr * self.options.rate_factor(self.global_step, epoch)

    def begin_fine_tune(self) -> bool:
        """Say whether a run is about to take its first step from trained weights, which are then to be scored."""
        generator, started = self.generator, self.generator.started()
        if self.options.mode == "decoder" and started < generator.shape.codebooks:
            raise UserError(
                "--model.mode decoder keeps the tokens of a trained codec, and this one has untrained codebooks. "
                "Give --model.init_from, or set --model.mode all."
            )
        if not started or self.history or self._start or (self.global_step and not self._imported):
            return False
        if name := generator.whole_fingerprint():
            self._earlier_names[name.hex()] = generator.fingerprint().hex()
        if started < generator.shape.codebooks:
            self._start_codebooks()
        return True

    def on_train_start(self) -> None:
        if not self.training:  # as `load` leaves it; otherwise a part that the user put in eval mode stays so
            self.train()
        self._imported = False
        self._start_codebooks()

    def _start_codebooks(self) -> None:
        trainer, random = self.trainer, torch.Generator().manual_seed(0)
        batches_a_step = trainer.world_size * int(min(trainer.accumulate_grad_batches, trainer.num_training_batches))
        self.generator.start(self._first_batches(random), random, batches_a_step, new_run=self.global_step == 0)

    def _first_batches(self, random: torch.Generator) -> Iterator[Tensor]:
        """Yield training audio without end. Each repeat is shifted, which gives the encoder new frames."""
        for batch in itertools.cycle(spare_training_loader(self.trainer)):
            audio = self._training_audio(batch).to(self.device)
            yield audio.roll(int(torch.randint(audio.shape[-1], (), generator=random)), -1)

    def _training_audio(self, batch: Any) -> Tensor:
        audio, config = _audio_of(batch, self.channels), self.discriminator_config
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
        most = shape.levels[-1]
        fewer = torch.randint(1, most + 1, (examples,), device=self.device)
        return most, torch.where(torch.rand(examples, device=self.device) < dropout, fewer, most)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        real, step, steps = self._training_audio(batch), self.global_step + 1, ManualSteps(self)
        self.objective.options = options = self.options
        fake, commit = self.generator(real, *self._draw_codebooks(len(real)))
        by_channel = (audio.flatten(0, 1)[:, None] for audio in (real, fake))
        losses = self.objective(self.discriminators, *by_channel, commit, step, steps.loss_scale())
        self.track(losses.metrics | self.generator.step_metrics(), len(real))
        if steps.backward(losses.proxy, batch_idx):
            if step == options.discriminator_start > 1 and options.is_adversarial(step):
                say(f"Step {step}: the warm-up is over, and the discriminators train from here on.")
            steps.step()
            self.after_step()
        return losses.metrics["loss"]

    def after_step(self) -> None:
        self.generator.after_step(self.hparams["revive_below"])

    @property
    def scoring(self) -> bool:
        return self.scores_start or super().scoring

    def on_validation_start(self) -> None:
        self._validations = {}
        if self.scoring:  # the codebooks get their entries only when training starts
            self.generator.require_started(self.generator.shape.levels[-1])

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        clips = _audio_of(batch, self.channels).split(1)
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
            validation.gather()
            if self.scores_start and place == 0:
                self._start = {"clips": validation.as_start()}
            stage, start = "test" if self.trainer.testing else "val", self._start.get("clips", [])
            metrics, details, review = validation.results(stage, start, self.scores_start)
            loss = (
                options.reconstruction_weight * metrics["reconstruction_loss"]
                + options.commit_weight * metrics["commit_loss"]
            )
            if not self.scores_start:
                self.record({"loss": loss} | metrics, details, review, place)
            elif place == 0:
                self._record_start({"loss": loss} | metrics, details, review)

    def _record_start(self, metrics: Metrics, details: Metrics, review: dict[str, Any]) -> None:
        """The start is the best so far. It stays out of `history`, which has the validations of training."""
        named = {f"val/{name}": value for name, value in metrics.items()}
        self._start["scores"] = scores = {"epoch": self.current_epoch, "step": self.global_step} | named
        if all(map(math.isfinite, scores.values())):
            self.best = {"scores": scores | details, "review": review}
        shown = (f"val/{name}" for name in (self.monitor.removeprefix("val/"), "stoi", "pesq"))
        say(f"The starting model scores {', '.join(f'{name} {named[name]:.4g}' for name in shown if name in named)}.")

    on_test_start, test_step, on_test_epoch_end = on_validation_start, validation_step, on_validation_epoch_end

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Return the batch's audio as all the codebooks reconstruct it."""
        return self(_audio_of(batch, self.channels))

    def predicted_audio(self, outputs: Tensor) -> tuple[Tensor, int]:
        return outputs[0].T.squeeze(1), self.sample_rate

    @property
    def sample_rate(self) -> int:
        """The rate, in Hz, of the audio that `encode` takes and `decode` gives."""
        return self.built().shape.sample_rate

    @property
    def channels(self) -> int:
        """The channels of that audio: 1, or 2 for a stereo model."""
        return self.built().shape.channels

    @property
    def bandwidths(self) -> list[float]:
        """The kbit/s that the codec is trained and scored at."""
        shape = self.built().shape
        return [shape.kbps(codebooks) for codebooks in shape.levels]

    def stream_encoder(self, bandwidth: float | None = None) -> Stream:
        """Open a stream whose `push` takes audio [B, channels, samples] and returns codes [B, codebooks, frames]."""
        return self._streaming().stream_encoder(self.built().shape.codebooks_at(bandwidth))

    def stream_decoder(self) -> Stream:
        """Open a stream whose `push` takes codes and returns audio."""
        return self._streaming().stream_decoder()

    def _streaming(self) -> CodecNetwork:
        if self.built().shape.chunk:
            raise UserError("This model scales whole chunks, so it cannot stream. Use `encode` or `encode_files`.")
        return self.generator

    def encode(
        self, audio: Tensor, bandwidth: float | None = None, lengths: Tensor | Sequence[int] | None = None
    ) -> Tensor:
        """Turn audio [B, channels, T] into codes [B, codebooks, frames], by default with all codebooks.

        With the `lengths` in samples of a padded batch, each clip gets the codes that it has alone, and then zeros.
        """
        generator, codebooks = self.built(), self.built().shape.codebooks_at(bandwidth)
        if lengths is None:
            return generator.encode(audio, codebooks)
        own = generator.encode_clips(generator.clips_of(audio, lengths), codebooks)
        frames = generator.shape.frames(audio.shape[-1])
        return torch.cat([nn.functional.pad(codes, (0, frames - codes.shape[-1])) for codes in own])

    def latents(self, audio: Tensor) -> Tensor:
        """Return the encoder's output [B, size, frames], before quantization. It carries no gradient."""
        return self.built().latents(audio)

    def scales(self, audio: Tensor) -> Tensor:
        """Return what each chunk is divided by, [B, chunks], which `decode` needs for the 48 kHz EnCodec."""
        return self.built().scales(audio)

    def decode(self, codes: Tensor, length: int | None = None, scales: Tensor | None = None) -> Tensor:
        """Turn codes into audio [B, channels, length]. Without a length, it is a whole number of hops."""
        audio = self.built().decode(codes, length, scales)
        if length is not None and not 0 <= length <= audio.shape[-1]:
            raise UserError(f"The length is {length}, and these codes hold {audio.shape[-1]} samples.")
        return audio[..., :length]

    def forward(self, audio: Tensor, bandwidth: float | None = None) -> Tensor:
        """Return what is left of audio [B, channels, T] after coding. It carries no gradient."""
        scales = {"scales": self.scales(audio)} if self.built().shape.chunk else {}
        return self.decode(self.encode(audio, bandwidth), audio.shape[-1], **scales)

    def encode_files(
        self,
        input: PathLike,
        output: PathLike,
        bandwidth: float | None = None,
        format: str | None = None,
        channels: str = "mix",
        level: float | None = None,
        devices: Sequence[str] = (),
    ) -> list[Path]:
        """Do what `lightning encode` does, and return the files of codes."""
        target = output_path(output)
        format = format or ("npy" if target.suffix.lower() == ".npy" else "ltc")
        settings = encoding.Settings(self.built().shape.codebooks_at(bandwidth), format, channels, level)
        return encoding.encode_files(self.generator, Path(input), target, settings, devices)

    def decode_files(
        self, input: PathLike, output: PathLike, bandwidth: float | None = None, sample_rate: int | None = None
    ) -> list[Path]:
        """Do what `lightning decode` does, and return the files written."""
        paths = Path(input), output_path(output)
        return decoding.decode_files(self.built(), self._earlier_names, *paths, bandwidth, sample_rate)

    def export(self, format: str, output: Path, checkpoint: Path | None = None, plain_keys: bool = False) -> list[Path]:
        check_choice("format", format, self.export_formats)
        self.built().require_started(1)
        if format == "academicodec":
            generator = self._seanet("AcademiCodec cannot build it. Use --format safetensors.")
            networks = academicodec.Networks(generator, self.discriminators, self.discriminator_config)
            return academicodec.write(networks, self.options, output_path(output), checkpoint, plain_keys)
        if plain_keys:
            raise UserError("--plain_keys applies only to the format academicodec.")
        return published.write(self.generator, output_path(output), checkpoint)

    def _seanet(self, refusal: str) -> SEANet:
        if not isinstance(generator := self.built(), SEANet):
            raise UserError(f"This codec is transformers' {type(generator).__name__}, and {refusal}")
        return generator

    def layered(self, micro_batch_size: int, length: int | None = None) -> "LayeredModel":
        """Return the generator as a chain of layers, with `length` samples of noise, for `schedule_model.profile`."""
        from lit_tasks.codec.layered import layered

        return layered(self._seanet("only our SEANet is cut into layers."), self.objective, micro_batch_size, length)

    def checkpoint_entry(self) -> dict[str, Any]:
        return super().checkpoint_entry() | {"start": self._start, "earlier_names": self._earlier_names}

    def options_in(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        entry = own_entry(checkpoint)
        # An imported file held no settings, so the user's contradict nothing but its sizes.
        saved = {} if entry.get("imported") else {"mode": "all"} | super().options_in(checkpoint)
        saved |= {name: entry["blueprint"].get(name) for name in _SIZES if saved.get(name) is None}
        free = [*self._unset, *blueprints.FREE_OPTIONS * _is_generator_alone(checkpoint)]
        return {name: value for name, value in saved.items() if name not in free}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry, stored = own_entry(checkpoint), super().options_in(checkpoint)
        entry["blueprint"] = found = blueprints.upgraded(entry["blueprint"])
        if _is_generator_alone(checkpoint):  # as with `init_from`
            asked = {name: self.hparams[name] for name in blueprints.FREE_OPTIONS}
            asked = {name: value for name, value in asked.items() if value not in (None, stored.get(name))}
            entry["blueprint"] = self._changed(found, asked, "the checkpoint")
        super().on_load_checkpoint(checkpoint)
        if entry["blueprint"] != found:
            checkpoint["state_dict"] = self._weights_from(checkpoint["state_dict"], found, "the checkpoint")
        self._fill_defaults(DEFAULTS | {name: value for name, value in stored.items() if value is not None})
        self._start, self._earlier_names = entry.get("start", {}), dict(entry.get("earlier_names", {}))
        self._imported = bool(self.fitting and entry.get("imported"))
        if self._imported:
            # Adam's moments come from the file. The rest of the optimizers' state follows from this run's options.
            optimizers = self._own_optimizers()
            for saved, fresh in zip(checkpoint["optimizer_states"], optimizers, strict=True):
                saved["param_groups"] = fresh.state_dict()["param_groups"]


def _is_generator_alone(checkpoint: Mapping[str, Any]) -> bool:
    """Whether this was imported from a file with no discriminators and no optimizers."""
    trained = any(optimizer["state"] for optimizer in checkpoint.get("optimizer_states", ()))
    return bool(own_entry(checkpoint).get("imported")) and not trained


def _audio_of(batch: Any, channels: int) -> Tensor:
    audio = batch.get("audio") if isinstance(batch, dict) else batch[0] if isinstance(batch, list | tuple) else batch
    if not (isinstance(audio, Tensor) and audio.ndim == 3 and audio.shape[1] == channels and audio.is_floating_point()):
        found = f"{audio.dtype} {list(audio.shape)}" if isinstance(audio, Tensor) else f"a {type(audio).__name__}"
        raise UserError(
            f"A codec's batch is float audio of the shape [batch, {channels}, samples], not {found}. "
            "datamodules.AudioFolderDataModule makes such batches."
        )
    return audio.float()
