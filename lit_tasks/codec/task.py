"""A codec's options, networks and checkpoint, and its use on audio."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lit_tasks.checkpoint import ENTRY, own_entry, plain
from lit_tasks.codec import files
from lit_tasks.codec.losses import CodecLoss
from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.codec.networks.discriminators import DiscriminatorConfig, make_discriminators, set_unit_gains
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.codec.networks.streaming import Stream, decoding_stream, encoding_stream
from lit_tasks.codec.options import Options
from lit_tasks.console import say
from lit_tasks.errors import UserError, check_choice
from lit_tasks.files import PathLike
from lit_tasks.task import Task
from lit_tasks.training.ema import EMAWeights

if TYPE_CHECKING:
    from schedule_model import LayeredModel

_SHAPE_OPTIONS = [field.name for field in dataclasses.fields(Architecture)]
_DISCRIMINATOR_OPTIONS = [field.name for field in dataclasses.fields(DiscriminatorConfig)]


class CodecTask(Task):
    """All of `Codec` but its training and validation steps."""

    default_datamodule = "datamodules.AudioFolderDataModule"
    export_formats = ("academicodec", "safetensors")
    baseline_name = "Noise of the same level"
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
            ema_decay: Validate and save a running average of the generator's weights, with this decay.
            pesq: Score wide-band PESQ too.
            patience: Stop after this many epochs without a better validation score.
        """
        given = {name: plain(value, name) for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__(patience)
        self.automatic_optimization = False
        self.options = Options(**{field.name: given[field.name] for field in dataclasses.fields(Options)})
        self._asked = {name: given[name] for name in self.inferred_options if given[name] is not None}
        self._init_from: str | None = given["init_from"]
        self._blueprint: dict[str, Any] | None = None
        self.ema = EMAWeights(self, "generator.")
        self.generator: SEANet
        self.discriminators: nn.ModuleDict
        # A checkpoint may yet replace the weights of `init_from`, which by then may be gone.
        if init_from is None:
            self.rebuild({"padding": "zeros" if causal else "reflect"} | self._asked)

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
            self._inherit(str(self._init_from))
        return self.generator

    def layered(self, micro_batch_size: int, length: int | None = None) -> "LayeredModel":
        """Return the generator as a chain of layers, with `length` samples of noise, for `schedule_model.profile`."""
        from lit_tasks.codec.layered import layered

        return layered(self, micro_batch_size, length)

    def _inherit(self, name: str) -> None:
        from lit_tasks.codec.importing import open_any

        source = open_any(name, self._asked.get("sample_rate"))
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
        return encoding_stream(self.built(), self.built().shape.codebooks_at(bandwidth))

    def stream_decoder(self) -> Stream:
        """Open a stream whose `push` takes codes and returns audio."""
        return decoding_stream(self.built())

    def encode(self, audio: Tensor, bandwidth: float | None = None) -> Tensor:
        """Turn audio [B, 1, T] into codes [B, codebooks, frames], by default with all codebooks."""
        return self.stream_encoder(bandwidth).push(audio, last=True)

    def decode(self, codes: Tensor, length: int | None = None) -> Tensor:
        """Turn codes into audio [B, 1, length]. Without a length, it is a whole number of hops."""
        audio = self.stream_decoder().push(codes, last=True)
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
        return files.encode_files(self.built(), Path(input), Path(output), bandwidth, format)

    def decode_files(
        self, input: PathLike, output: PathLike, bandwidth: float | None = None, sample_rate: int | None = None
    ) -> list[Path]:
        """Do what `lightning decode` does, and return the files written."""
        return files.decode_files(self.built(), Path(input), Path(output), bandwidth, sample_rate)

    def export(self, format: str, output: Path, checkpoint: Path | None = None, plain_keys: bool = False) -> list[Path]:
        from lit_tasks.codec import exporting

        check_choice("format", format, self.export_formats)
        return exporting.write(self, format, Path(output), checkpoint, plain_keys)

    def refuse_conflicts(self, checkpoint: Mapping[str, Any]) -> None:
        entry, saved = own_entry(checkpoint), dict(checkpoint["hyper_parameters"])
        if entry.get("imported"):
            saved = {}  # the file held no settings, so the user's contradict nothing but its sizes
        sizes = {name: value for name, value in entry["blueprint"].items() if saved.get(name) is None}
        super().refuse_conflicts({**checkpoint, "hyper_parameters": saved | sizes})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[ENTRY]["shadows"] = self.ema.save(checkpoint["state_dict"])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.ema.reset()
        if self.fitting and "shadows" in checkpoint[ENTRY]:
            self.ema.load(checkpoint["state_dict"], checkpoint[ENTRY]["shadows"])
