"""`VoiceLoRA`: its options, network, optimizer, steps and checkpoint."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
import torchaudio
from torch import Tensor, nn

from lit_tasks.checkpoint import own_entry
from lit_tasks.console import say
from lit_tasks.distributed import gather, whole
from lit_tasks.errors import UserError, check_choice, check_range
from lit_tasks.files import PathLike, check_outputs, output_path
from lit_tasks.media.audio import fitted, length_at
from lit_tasks.media.listening import LISTEN, comparison
from lit_tasks.task import Metrics, Task
from lit_tasks.training.allocator import KeepFreedMemory
from lit_tasks.training.base import TaskCallback, logs_at, of_kind
from lit_tasks.training.schedule import RateSchedule
from lit_tasks.voice import adapters, exports, files, flow, importing, speaking, synthesis, verdicts
from lit_tasks.voice.base import BUILT_IN, DEMO, Base, load_base
from lit_tasks.voice.batches import Batch, Clip, analyse, collate
from lit_tasks.voice.encoder import DEFAULT_ENCODER, SpeechEncoder, is_same_encoder
from lit_tasks.voice.frozen import FrozenInHalfPrecision, smallest_copy
from lit_tasks.voice.gpt.bert import Bert, aligned_spans, find_bert
from lit_tasks.voice.gpt.decoding import Sampler
from lit_tasks.voice.gpt.finding import first_stage
from lit_tasks.voice.gpt.module import VoiceGPT
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.pretrained import find_pretrained
from lit_tasks.voice.synthesis import Sampling, Utterance
from lit_tasks.voice.text.pronunciations import Pronunciations, read_pronunciations
from lit_tasks.voice.versions import SIZES, STORED_RATE, VERSIONS
from lit_tasks.voice.vocoding import Renderer

if TYPE_CHECKING:
    from schedule_model import LayeredModel

_DEFAULT_RANK = 32
# The second is that of Lightning's WeightAveraging.
_WEIGHTS = {"state_dict", "current_model_state"}
_NEEDS_OUR_DATA = "VoiceLoRA takes the prepared clips of datamodules.VoiceDataModule, not those of another loader."
_CLIPS_HEARD = 2
_FRAMES_HEARD = 800

# A loader's number, and a clip's place in it.
_Key = tuple[int, int]


class _Result(NamedTuple):
    metrics: dict[str, float]
    sound: Tensor | None


class Speaker(NamedTuple):
    """What the task takes from its training data.

    Attributes:
        name: The experiment's, which exports are named after.
        encoder: The `identity` of the encoder that made its speech features.
        reference: The `pcm`, `speech`, `text` and `normalized` text of the clip that prompts synthesis.
        sample_speech: Returns [frames, width] of speech features, to fit a new codebook to.
    """

    name: str
    encoder: dict[str, Any]
    reference: dict[str, Any]
    sample_speech: Callable[[], Tensor]


class VoiceLoRA(Task):
    """Fine-tunes the second stage of GPT-SoVITS v3 or v4, by conditional flow matching.

    Attributes:
        progress: The epochs begun and the steps taken, which exports are named after.
    """

    default_datamodule = "datamodules.VoiceDataModule"
    prediction_writer = "callbacks.AudioPredictionWriter"
    report_sections = ("callbacks.report.listening.sections",)
    fit_callbacks = ("callbacks.AudioLogger", "callbacks.LoRACheckpoint")
    importers: ClassVar = {"GPT-SoVITS's LoRA files": importing.read}
    metric_meanings: ClassVar = {**Task.metric_meanings, "mel_distance": "Difference of spectrograms; lower is better"}
    export_formats = exports.FORMATS
    cuda_precision = "16-mixed"
    source_options = ("base", "init_from", "vocoder")
    free_options = Task.free_options | {
        *source_options,
        *("encoder", "gradient_checkpointing", "val_samples", "sample_steps", "guidance", "speed"),
    }
    inferred_options = frozenset({"lora_rank"})
    handed_back = (*Task.handed_back, "name", "progress", "_encoder_used", "_reference", "_base_values")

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
            if self.hparams[name] is not None and not (name == "base" and self.hparams[name] in BUILT_IN):
                self.hparams[name] = os.path.abspath(os.path.expanduser(self.hparams[name]))  # noqa: PTH100, PTH111
        if mode == "lora":
            self.baseline_name, self.baseline_phrase = "Base model", "the base model"
        self.version, self.adapts = VERSIONS[version], mode == "lora"
        self.network: Synthesizer
        self.name, self.progress = "voice", [0, 0]
        self._blueprint: dict[str, Any] | None = None
        self._encoder_used: dict[str, Any] = {"name": DEFAULT_ENCODER, "digest": None}
        self._reference: dict[str, Any] | None = None
        self._base_values: dict[str, Tensor] = {}
        self._caveats_given: set[str] = set()
        self._coin_seed = 0
        self._stepped: list[torch.optim.Optimizer] = []
        self._stored_encoder: str | None = None

    @property
    def headline_metrics(self) -> list[str]:
        return ["loss", "mel_distance"]

    @property
    def curve_metrics(self) -> list[str]:
        # Validation has no shortcut steps, whose loss is far smaller, so flow_loss is its counterpart in training.
        return ["loss", "flow_loss", "shortcut_loss", "mel_distance"]

    @property
    def blueprint(self) -> dict[str, Any] | None:
        return self._blueprint

    @property
    def input_spec(self) -> dict[str, Any]:
        return {"version": self.version, "untrained": self.hparams["base"] == DEMO}

    def adapt_to(self, info: Mapping[str, Any]) -> None:
        """Check that the data fits the network, and build that if no checkpoint has."""
        if (speaker := info.get("speaker")) is None:
            if self._blueprint is None and (self.fitting or self._attached is None):
                self.build()
            return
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
        if self.fitting or self._reference is None:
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
                if speaker is None:
                    raise UserError(_NEEDS_OUR_DATA)
                base.network.start_from_nothing(speaker.sample_speech())
        self._assemble(base, rank if self.adapts else None)
        trained_with = (start and start.record.get("encoder")) or base.encoder
        if speaker is not None:
            self._warn_of_encoder(trained_with, speaker.encoder)
        self._encoder_used = trained_with or self._encoder_used
        if start is not None:
            start.load_into(self.network, base.digest if self.adapts else None)
            self.progress = start.progress
            if self.fitting:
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
            self._base_values = {key: smallest_copy(value) for key, value in kept.items()}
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
        if source not in BUILT_IN and not (source and Path(source).exists()):
            raise UserError(f"The checkpoint leaves out its base, which is not at {source}. {remedy}")
        base = self._load_base()
        if base.digest != blueprint["base"]:
            raise UserError(f"{source} is not the base that the checkpoint was trained on. {remedy}")
        self._assemble(base, blueprint["lora_rank"])

    def _is_tuned(self, key: str) -> bool:
        return adapters.is_tuned(key) or key in self._base_values

    def _count_as_tuned(self, weights: Mapping[str, Tensor]) -> None:
        """Call this before weights of the base change, as they do once a user unfreezes them."""
        new = {key: value for key, value in weights.items() if self.adapts and not self._is_tuned(key)}
        self._base_values |= {key: value.detach().to("cpu", copy=True) for key, value in new.items()}

    @contextlib.contextmanager
    def as_base(self) -> Iterator[None]:
        """Put the base's weights in the place of the tuned ones for a while."""
        tuned = {key: value for key, value in self.network.state_dict().items() if self._is_tuned(key)}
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

    def setup(self, stage: str) -> None:
        self.adapt_to({})
        self._results: dict[_Key, dict[str, Any]] = {}
        self._baselines: dict[_Key, _Result] = {}
        self._plain_sounds: dict[_Key, dict[str, Tensor]] = {}
        self._prompt: synthesis.Prompt | None = None
        if stage == "predict" or self.hparams["val_samples"]:
            self._render = Renderer(self.version, self.hparams["vocoder"], self.hparams["base"])
        if stage == "fit" and self.global_step == 0:
            self._coin_seed, self.progress = int(os.environ.get("PL_GLOBAL_SEED", 0)), [0, 0]

    def training_callbacks(self) -> list[TaskCallback]:
        return [*super().training_callbacks(), KeepFreedMemory(), *([FrozenInHalfPrecision()] if self.adapts else [])]

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        options = self.hparams
        optimizer = torch.optim.AdamW(trained, options["lr"], (0.8, 0.99), 1e-9, options["weight_decay"], fused=True)
        return RateSchedule(optimizer, self, self._rate).every_step()

    def _rate(self, epoch: int, batch_idx: int) -> float:
        return self.hparams["lr"] * self.hparams["lr_decay"] ** (epoch + 1)

    def on_train_start(self) -> None:
        self.train()  # a task that was loaded is in eval mode, and Lightning leaves it so
        self._base_parameters = {key: each for key, each in self.network.named_parameters() if not self._is_tuned(key)}

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._count_as_tuned({key: each for key, each in self._base_parameters.items() if each.requires_grad})
        # Lightning would clear the gradients only after the forward pass, which is when memory peaks.
        while self._stepped:
            self._stepped.pop().zero_grad()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if not isinstance(batch, Batch):
            raise UserError(_NEEDS_OUR_DATA)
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
        self._stepped.append(optimizer)
        if logs_at(self.trainer, self.global_step + 1):
            gradients = [each.grad for each in self.parameters() if each.grad is not None]
            norm, rate = whole(torch.nn.utils.get_total_norm(gradients)), optimizer.param_groups[0]["lr"]
            self.log_dict({"train/grad_norm": norm, "train/lr": norm.new_full((), rate)}, on_epoch=False)

    def _sampling(self, seed: int, speed: float = 1.0) -> Sampling:
        return Sampling(self.hparams["sample_steps"] or self.version.steps, self.hparams["guidance"], speed, seed)

    def validation_step(self, item: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> None:
        """Score one clip alone, since padding would change its result."""
        if not (isinstance(item, dict) and "clip" in item):
            raise UserError(_NEEDS_OUR_DATA)
        if not (self.scoring or self.trainer.sanity_checking):
            return
        index, result = (dataloader_idx, item["index"]), self._score(item)
        if index not in self._baselines:
            self._baselines[index] = self._baseline(item)
        baseline, heard = self._baselines[index], None
        if result.sound is not None:
            others = {} if baseline.sound is None else {"Base model": baseline.sound}
            sounds = self._without_the_network(item, index) | others | {"Tuned model": result.sound}
            heard = comparison(item["name"], self._render.rate, sounds)
        self._results[index] = {"metrics": result.metrics, "baseline": baseline.metrics, "heard": heard}

    test_step = validation_step

    def _reference_clip(self) -> Clip:
        if self._reference is None:
            raise UserError(_NEEDS_OUR_DATA)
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

    def _without_the_network(self, item: dict[str, Any], index: _Key) -> dict[str, Tensor]:
        """The recording, and its own mel made audible, which is the best that any tuning could sound."""
        if index not in self._plain_sounds:
            alone, rate = self._render(item["clip"].mel[:, :_FRAMES_HEARD]), self._render.rate
            with torch.autocast("cpu", enabled=False):
                recording = torchaudio.functional.resample(item["pcm"].cpu() / 32768, STORED_RATE, rate)
            label = f"{self._render.name[0].upper()}{self._render.name[1:]} alone"
            self._plain_sounds[index] = {"Recording": recording[: len(alone)], label: alone}
        return self._plain_sounds[index]

    def on_validation_epoch_end(self) -> None:
        merged = {index: result for rank in gather(self._results) for index, result in rank.items()}
        self._results = {}
        for place in sorted({place for place, _ in merged}):
            results = [merged[index] for index in sorted(merged) if index[0] == place]
            baseline = {f"baseline/{name}": value for name, value in _means(results, "baseline").items()}
            review: dict[str, Any] = {LISTEN: [each["heard"] for each in results if each["heard"]]}
            if self.hparams["base"] == DEMO:
                review["warning"] = (
                    "The demo's base is untrained, so it and the tuned model make loud noise. Turn the volume down."
                )
            self.record(_means(results, "metrics"), baseline, review, place)

    on_test_epoch_end = on_validation_epoch_end

    def warnings_about(self, scores: Metrics, review: dict[str, Any], stage: str) -> list[str]:
        remedy = "Check the transcripts, or lower --model.lr." if self.adapts else "Train for longer, or on more clips."
        return verdicts.against_baseline(self, scores, self.headline_metrics, f"Listen before you use it. {remedy}")

    def on_predict_start(self) -> None:
        self._encoder = self._load_encoder("--model.encoder")

    def _load_encoder(self, flag: str, given: PathLike | None = None) -> SpeechEncoder:
        name = str(given or self.hparams["encoder"] or self._encoder_used["name"])
        chosen = given is not None or self.hparams["encoder"] not in (None, self._stored_encoder)
        if not (chosen or Path(name).is_dir()):
            name = str(find_pretrained(PureWindowsPath(name).name, self.hparams["base"]) or name)
        # A checkpoint must not choose what gets downloaded.
        encoder = SpeechEncoder(name, self.device, download=chosen or name == DEFAULT_ENCODER)
        if encoder.width != (width := self.network.size.unit_width):
            raise UserError(f"{flag} gives {encoder.width} channels, and the network takes {width}.")
        self._warn_of_encoder(self._encoder_used, encoder.identity)
        return encoder

    def predict_step(self, item: dict[str, Any], batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        """Return the recording in the tuned voice, as `audio` [samples] and its `rate`."""
        if not (isinstance(item, dict) and "target" in item):
            raise UserError(_NEEDS_OUR_DATA)
        if self._prompt is None:
            reference = item["reference"] or self._training_reference()
            self._prompt = synthesis.prompt_from_recording(self.network, self._encoder, reference)
        speed, rate, target = self.hparams["speed"], self._render.rate, item["target"]
        sampling = self._sampling(int(os.environ.get("PL_GLOBAL_SEED", 0)), speed)
        mel = synthesis.convert(self.network, self._encoder, self._prompt, target, sampling)
        if not mel.isfinite().all():
            advice = "The voice may be damaged" if "32" in self.trainer.precision else "Try --trainer.precision 32-true"
            raise UserError(f"The result for {item['name']} is not finite. {advice}.")
        length = length_at(round(len(target.wave) / speed), STORED_RATE, rate)
        return {"audio": torch.from_numpy(fitted(self._render(mel).numpy(), length)), "rate": rate}

    def predicted_audio(self, outputs: dict[str, Any]) -> tuple[Tensor, int]:
        return outputs["audio"], outputs["rate"]

    def _training_reference(self) -> Utterance:
        if self._reference is None:
            raise UserError("An imported voice has no clip of its own. Give 3 to 10 s of it as --data.reference.")
        return Utterance(self._reference["pcm"] / 32768, self._reference["text"])

    def speak(self, text: str, gpt: VoiceGPT | PathLike | None = None, **options: Any) -> tuple[Tensor, int]:
        """Say a text of any length, and return its samples and their rate.

        Args:
            text: What to say.
            gpt: The first stage, or its file; by default the s1v3.ckpt beside the base.
            options: Those of `lightning speak`, such as language, reference, reference_text, speed and seed.
        """
        training = self.training
        try:
            sounds, rate = self.eval()._narrate(text, gpt, **options)
            return torch.cat(list(sounds)), rate
        finally:
            self.train(training)

    def _narrate(
        self,
        text: str,
        gpt: VoiceGPT | PathLike | None = None,
        *,
        language: str = "auto",
        split: str = "sentences",
        pronunciations: PathLike | None = None,
        reference: PathLike | None = None,
        reference_text: str | None = None,
        reference_language: str | None = None,
        top_k: int = 15,
        top_p: float = 1.0,
        temperature: float = 1.0,
        repetition_penalty: float = 1.35,
        sample_steps: int | None = None,
        guidance: float | None = None,
        speed: float | None = None,
        pause: float = 0.3,
        batch_size: int = 4,
        seed: int = 0,
        encoder: PathLike | None = None,
        vocoder: PathLike | None = None,
        bert: PathLike | None = None,
    ) -> tuple[Iterator[Tensor], int]:
        """Check all the input, and return the sounds to come and their rate."""
        self._record()
        given = {"steps": sample_steps, "guidance": guidance, "speed": speed}
        sampling = self._sampling(seed, self.hparams["speed"])._asdict()
        sampling |= {name: value for name, value in given.items() if value is not None}
        sampler = Sampler(top_k, top_p, temperature, repetition_penalty)
        delivery = speaking.Delivery(sampler, Sampling(**sampling), pause, batch_size)
        words = read_pronunciations(pronunciations)
        pieces = speaking.read_pieces(text, speaking.checked_language(language, "language"), split, words)
        heard_in = speaking.checked_language(reference_language or language, "reference_language")
        heard, base = self._spoken_reference(reference, reference_text, heard_in, words), self.hparams["base"]
        first = first_stage(gpt, self.network, base)
        mandarin = any(piece.mandarin for piece in (*pieces, heard.transcript))
        reader = Bert(find_bert(bert, base), "--bert") if mandarin else None
        file = str(Path(vocoder).expanduser()) if vocoder else self.hparams["vocoder"]
        render, listener = Renderer(self.version, file, base, "--vocoder"), self._load_encoder("--encoder", encoder)
        narrator = speaking.Narrator(first, self.network, listener, reader, heard, delivery)
        return narrator.sounds(pieces, render), render.rate

    def _spoken_reference(
        self, path: PathLike | None, text: str | None, language: str, words: Pronunciations
    ) -> speaking.Reference:
        if path is not None:
            return speaking.read_reference(Path(path).expanduser(), text, language, words)
        if text is not None:
            raise UserError("--reference_text needs --reference.")
        if self._reference is None:
            raise UserError("An imported voice has no clip of its own. Give 3 to 10 s of it as --reference.")
        phonemes, spans = self._reference["text"].cpu(), []
        try:
            spans = aligned_spans(phonemes.tolist(), self._reference.get("normalized", ""))
        except UserError:
            say("Warning: the checkpoint lacks its Mandarin clip's text, which BERT reads. Prefer a --reference.")
        return speaking.stored_reference(self._reference["pcm"].cpu() / 32768, phonemes, spans)

    def _without_base(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            key: value
            for key, value in weights.items()
            if not (self.adapts and key.startswith("network.")) or self._is_tuned(key.removeprefix("network."))
        }

    def checkpoint_entry(self) -> dict[str, Any]:
        facts = {"name": self.name, "progress": self.progress, "coin_seed": self._coin_seed}
        return super().checkpoint_entry() | facts | {"encoder": self._encoder_used, "reference": self._reference}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for key in _WEIGHTS & checkpoint.keys():
            checkpoint[key] = self._without_base(checkpoint[key])
        super().on_save_checkpoint(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = own_entry(checkpoint)
        if self.fitting and entry.get("imported"):
            raise UserError("An imported checkpoint has no run to resume. Give it as --model.init_from.")
        super().on_load_checkpoint(checkpoint)
        own = self.state_dict()
        for key in _WEIGHTS & checkpoint.keys():
            # The frozen weights are filled in only once the tuned ones are known to be complete.
            files.require_tensors(checkpoint[key], self._without_base(own), "The checkpoint", "It is damaged.")
            weights = self.network.state_dict().items()
            self._count_as_tuned({name: value for name, value in weights if f"network.{name}" in checkpoint[key]})
            checkpoint[key] = own | checkpoint[key]
        self.name, self.progress, self._encoder_used = entry["name"], entry["progress"], entry["encoder"]
        self._reference, self._coin_seed = entry["reference"] or self._reference, entry["coin_seed"]
        self._stored_encoder = self.options_in(checkpoint).get("encoder")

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
        path, name = output_path(output), self.export_name(format)
        if path.is_dir() or not path.suffix:
            path /= name
        if (path.suffix.lower() == ".safetensors") != (format == "safetensors"):
            raise UserError(f"--output {path} must end in {Path(name).suffix} for the format {format}.")
        check_outputs(output_path(output), [path], [checkpoint, *map(self.hparams.get, self.source_options)])
        if format == "merged" and self.fitting:
            for frozen in of_kind(self.trainer, FrozenInHalfPrecision):
                frozen.restore()
        exports.write(format, path, self.network, self._record(), *self.progress)
        unfrozen = [key for key in self._base_values if not adapters.is_tuned(key)]
        if (caveat := exports.caveat(format, self._record(), unfrozen)) and caveat not in self._caveats_given:
            self._caveats_given.add(caveat)
            say(caveat)
        return [path]


def _means(results: list[dict[str, Any]], role: str) -> dict[str, float]:
    return {name: fmean(each[role][name] for each in results if name in each[role]) for name in results[0][role]}


def mel_distance(first: Tensor, second: Tensor) -> float:
    """The mean absolute difference of two normalised mels, in natural-log units."""
    frames = min(first.shape[1], second.shape[1])
    return 7 * float((first[:, :frames] - second[:, :frames]).abs().mean())
