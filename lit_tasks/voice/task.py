"""The voice task's options, network and checkpoint. `VoiceLoRA` adds the steps."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_tasks.checkpoint import own_entry, refuse_checkpoint_as_output
from lit_tasks.console import say
from lit_tasks.errors import UserError, check_choice, check_range
from lit_tasks.task import Task
from lit_tasks.voice import adapters, exports, files
from lit_tasks.voice.base import DEMO, Base, load_base
from lit_tasks.voice.encoder import DEFAULT_ENCODER, is_same_encoder
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.versions import SIZES, VERSIONS

if TYPE_CHECKING:
    from schedule_model import LayeredModel

_DEFAULT_RANK = 32


class Speaker(NamedTuple):
    """What the task takes from its training data.

    Attributes:
        name: The experiment's, which exports are named after.
        encoder: The `identity` of the encoder that made its speech features.
        reference: The `pcm`, `speech` and `text` of the clip that prompts synthesis.
        sample_speech: Returns [frames, width] of speech features, to fit a new codebook to.
    """

    name: str
    encoder: dict[str, Any]
    reference: dict[str, Tensor]
    sample_speech: Callable[[], Tensor]


class VoiceTask(Task):
    """
    Attributes:
        progress: The epochs begun and the steps taken, which exports are named after.
    """

    default_datamodule = "datamodules.VoiceDataModule"
    export_formats = exports.FORMATS
    cuda_precision = "16-mixed"
    source_options = ("base", "init_from", "vocoder")
    free_options = Task.free_options | {
        *source_options,
        *("encoder", "gradient_checkpointing", "val_samples", "sample_steps", "guidance", "speed"),
    }
    inferred_options = frozenset({"lora_rank"})
    handed_back = (*Task.handed_back, "name", "progress", "_encoder_used", "_reference")

    def __init__(
        self,
        version: str = "v4",
        base: str | Path | None = None,
        *,
        size: str = "full",
        mode: str = "lora",
        lora_rank: int | None = None,
        init_from: str | Path | None = None,
        lr: float = 1e-4,
        lr_decay: float = 0.999875,
        weight_decay: float = 0.01,
        gradient_checkpointing: bool = False,
        val_draws: int = 4,
        val_samples: int = 2,
        vocoder: str | Path | None = None,
        encoder: str | Path | None = None,
        sample_steps: int | None = None,
        guidance: float = 0.0,
        speed: float = 1.0,
        patience: int | None = None,
    ) -> None:
        """
        Args:
            version: "v3" or "v4".
            base: s2Gv3.pth or s2Gv4.pth, a merged export, or the checkpoint of a run that trained all weights.
            size: "full" is the published network. "small" trains on a CPU, and "tiny" is for the demo.
            mode: "lora" trains what GPT-SoVITS trains. "all" trains every weight, from the base or from nothing.
            lora_rank: The rank of the adapters; by default 32, or that of `init_from`.
            init_from: A LoRA file, the original's G_*.pth, or a checkpoint, whose weights start a new run.
            lr: AdamW's learning rate.
            lr_decay: The rate is multiplied by this at the start of every epoch.
            weight_decay: AdamW's.
            gradient_checkpointing: Save memory by computing each block again in the backward pass.
            val_draws: How many fixed noises and times each held-out clip's loss is averaged over.
            val_samples: How many held-out clips are resynthesised, for the mel distance and for listening.
            vocoder: The vocoder's file; by default the one beside the base, and failing that Griffin-Lim.
            encoder: For `predict`, the speech encoder's hub name or folder; by default the training data's.
            sample_steps: Steps of the sampler; by default 32 for v3 and 8 for v4.
            guidance: The weight of classifier-free guidance in the sampler.
            speed: For `predict`, the pace relative to the recording's.
            patience: Stop after this many epochs without a better validation loss.
        """
        super().__init__(patience)
        check_choice("model.version", version, tuple(VERSIONS))
        check_choice("model.size", size, tuple(SIZES))
        check_choice("model.mode", mode, ("lora", "all"))
        check_range("model.lora_rank", lora_rank, 1, 1024)
        check_range("model.lr", lr, 0, ends="(]")
        check_range("model.lr_decay", lr_decay, 0, 1, "(]")
        check_range("model.weight_decay", weight_decay, 0)
        check_range("model.val_draws", val_draws, 1, 64)
        check_range("model.val_samples", val_samples, 0)
        check_range("model.sample_steps", sample_steps, 1, 1000)
        check_range("model.guidance", guidance, 0, 10)
        check_range("model.speed", speed, 0.5, 2)
        if mode == "all" and lora_rank is not None:
            raise UserError("--model.lora_rank does not apply to --model.mode all.")
        for name in self.source_options:
            if self.hparams[name] == "":
                raise UserError(f"--model.{name} is empty.")
            if self.hparams[name] is not None and (name, self.hparams[name]) != ("base", DEMO):
                self.hparams[name] = os.path.abspath(os.path.expanduser(self.hparams[name]))  # noqa: PTH100, PTH111
        if mode == "lora":
            self.baseline_name, self.baseline_phrase = "Base model", "the base model"
        self.version, self.adapts = VERSIONS[version], mode == "lora"
        self.network: Synthesizer
        self.name, self.progress = "voice", [0, 0]
        self._blueprint: dict[str, Any] | None = None
        self._encoder_used: dict[str, Any] = {"name": DEFAULT_ENCODER, "digest": None}
        self._reference: dict[str, Tensor] | None = None
        self._base_values: dict[str, Tensor] = {}
        self._caveats_given: set[str] = set()

    @property
    def blueprint(self) -> dict[str, Any] | None:
        return self._blueprint

    def adapt_to(self, speaker: Speaker, training: bool) -> None:
        """Check that the data fits the network, and before training, build that."""
        width, size = len(speaker.reference["speech"]), self.hparams["size"]
        if width != SIZES[size].unit_width:
            raise UserError(
                f"The speech features have {width} channels, and the '{size}' network takes {SIZES[size].unit_width}. "
                "Prepare the clips with another --encoder."
            )
        if self._blueprint is not None:
            self._warn_of_encoder(self._encoder_used, speaker.encoder)
        else:
            self.build(speaker)
        if training or self._reference is None:
            self.name, self._encoder_used, self._reference = speaker.name, speaker.encoder, speaker.reference

    def _warn_of_encoder(self, trained: dict[str, Any] | None, given: dict[str, Any]) -> None:
        if trained is not None and not is_same_encoder(trained, given):
            say(
                f"Warning: the network learnt the features of {trained['name']}, and gets those of {given['name']}. "
                "It will not understand them."
            )

    def build(self, speaker: Speaker | None = None) -> None:
        """Make the network that a new run starts with."""
        options = self.hparams
        start = None if options["init_from"] is None else adapters.Start(Path(options["init_from"]))
        if start is not None:
            self._check_start(start)
        rank = options["lora_rank"] or (start.rank if start else None) or _DEFAULT_RANK
        if self.adapts or (options["base"] is not None and start is None):
            base = self._load_base()
        else:
            base = Base(Synthesizer(self.version, SIZES[options["size"]]), "")
            if start is None:
                assert speaker is not None
                base.network.start_from_nothing(speaker.sample_speech())
        self._assemble(base, rank if self.adapts else None)
        trained_with = (start and start.record.get("encoder")) or base.encoder
        if speaker is not None:
            self._warn_of_encoder(trained_with, speaker.encoder)
        self._encoder_used = trained_with or self._encoder_used
        if start is not None:
            start.load_into(self.network, base.digest if self.adapts else None)
            self.progress = start.progress
            say(f"Starting from the weights of {start.path}, with a new optimizer.")

    def _check_start(self, start: adapters.Start) -> None:
        if self.adapts and start.rank is None:
            raise UserError(f"--model.init_from {start.path} has no LoRA weights. A whole model is a --model.base.")
        if not self.adapts and start.rank is not None:
            raise UserError(f"{start.path} has LoRA weights. For --model.mode all, export it with --format merged.")
        if self.hparams["lora_rank"] not in (None, start.rank):
            raise UserError(f"--model.lora_rank is {self.hparams['lora_rank']}, and {start.path} has {start.rank}.")

    def _load_base(self) -> Base:
        if self.hparams["base"] is None:
            published = self.hparams["size"] == "full"
            theirs = f"GPT-SoVITS's pretrained_models/{self.version.base_file}"
            remedy = theirs if published else "the checkpoint of a run with --model.mode all"
            raise UserError(f"LoRA needs --model.base, such as {remedy}.")
        return load_base(self.hparams["base"], self.version, self.hparams["size"])

    def _assemble(self, base: Base, rank: int | None) -> None:
        network = base.network
        if rank is None:
            adapters.train_everything(network)
        else:
            kept = {key: value for key, value in network.state_dict().items() if adapters.is_tuned(key)}
            self._base_values = {key: value.clone() for key, value in kept.items()}
            adapters.add_lora(network, rank)
        network.velocity.recompute = self.hparams["gradient_checkpointing"]
        self.network, self.hparams["lora_rank"] = network.to(self.building_device), rank
        facts = {"version": self.version.name, "size": self.hparams["size"], "lora_rank": rank}
        self._blueprint = facts | {"base": None if rank is None else base.digest}

    def parts_to_shard(self) -> list[nn.Module]:
        """The transformer's layers, which hold most of the base and which every rank calls equally often."""
        self.network.velocity.whole_batches = True
        return [part for block in self.network.velocity.transformer_blocks for part in block.children()]

    def layered(self, micro_batch_size: int, length: int | None = None) -> "LayeredModel":
        """Return the network as a chain of layers, with `length` frames of noise, for `schedule_model.profile`."""
        from lit_tasks.voice.layered import layered

        if self._blueprint is None:  # any weights take as long, so no base is read
            network = Synthesizer(self.version, SIZES[self.hparams["size"]])
            self._assemble(Base(network, ""), (self.hparams["lora_rank"] or _DEFAULT_RANK) if self.adapts else None)
        return layered(self.network, micro_batch_size, length)

    def rebuild(self, blueprint: dict[str, Any]) -> None:
        if blueprint["base"] is None:
            self._assemble(Base(Synthesizer(self.version, SIZES[blueprint["size"]]), ""), None)
            return
        source, remedy = self.hparams["base"], "Give its place with --model.base (for export, --base; for load, base=)."
        if source != DEMO and not (source and Path(source).exists()):
            raise UserError(f"The checkpoint leaves out its base, which is not at {source}. {remedy}")
        base = self._load_base()
        if base.digest != blueprint["base"]:
            raise UserError(f"{source} is not the base that the checkpoint was trained on. {remedy}")
        self._assemble(base, blueprint["lora_rank"])

    @contextlib.contextmanager
    def as_base(self) -> Iterator[None]:
        """Put the base's weights in the place of the tuned ones for a while."""
        tuned = {key: value for key, value in self.network.state_dict().items() if adapters.is_tuned(key)}
        kept = {key: value.clone() for key, value in tuned.items()}
        try:
            for key, value in tuned.items():
                value.copy_(self._base_values.get(key, torch.zeros(())))
            torch.clear_autocast_cache()
            yield
        finally:
            for key, value in tuned.items():
                value.copy_(kept[key])
            torch.clear_autocast_cache()

    def saved_weights(self) -> dict[str, Tensor]:
        """Return what a checkpoint holds: with LoRA, nothing of the frozen base."""
        return {
            key: value
            for key, value in self.state_dict().items()
            if not (self.adapts and key.startswith("network.")) or adapters.is_tuned(key.removeprefix("network."))
        }

    def own_state(self) -> dict[str, Any]:
        facts = {"name": self.name, "progress": self.progress}
        return super().own_state() | facts | {"encoder": self._encoder_used, "reference": self._reference}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = self.saved_weights()
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        entry, saved = own_entry(checkpoint), checkpoint["state_dict"]
        if self.fitting and entry.get("imported"):
            raise UserError("An imported checkpoint has no run to resume. Give it as --model.init_from.")
        # The frozen weights are filled in only once the tuned ones are known to be complete.
        files.require_tensors(saved, self.saved_weights(), "The checkpoint", "It is damaged.")
        checkpoint["state_dict"] = self.state_dict() | saved
        self.name, self.progress, self._encoder_used = entry["name"], entry["progress"], entry["encoder"]
        self._reference = entry["reference"] or self._reference

    def export_name(self, format: str = "gpt-sovits", name: str | None = None, best: bool = False) -> str:
        """Name an export of the present weights, or of those that validated best."""
        metrics = self.best["scores"] if best and self.best else None
        progress = self.progress if metrics is None else [metrics["epoch"] + 1, metrics["step"]]
        return exports.file_name(format, name or self.name, self._record(), *progress)

    def _record(self) -> dict[str, Any]:
        if self._blueprint is None:
            raise UserError("This task has no network yet. Fit it, or open a checkpoint with lit_tasks.load.")
        encoder = self._encoder_used["name"]
        public = Path(encoder).name if Path(encoder).is_absolute() else encoder
        return self._blueprint | {"encoder": self._encoder_used | {"name": public}}

    def export(self, format: str, output: Path, checkpoint: Path | None = None) -> list[Path]:
        """Write to `output`, or if that is a folder or has no suffix, into it under the original's name."""
        check_choice("format", format, self.export_formats)
        path, name = Path(output), self.export_name(format)
        refuse_checkpoint_as_output(path)
        if path.is_dir() or not path.suffix:
            path /= name
        if (path.suffix.lower() == ".safetensors") != (format == "safetensors"):
            raise UserError(f"--output {path} must end in {Path(name).suffix} for the format {format}.")
        for option in self.source_options:
            if self.hparams[option] and Path(self.hparams[option]).resolve() == path.resolve():
                raise UserError(f"--output {path} is this run's --model.{option}. Choose another name.")
        exports.write(format, path, self.network, self._record(), *self.progress)
        if (caveat := exports.caveat(format, self._record())) and caveat not in self._caveats_given:
            self._caveats_given.add(caveat)
            say(caveat)
        return [path]
