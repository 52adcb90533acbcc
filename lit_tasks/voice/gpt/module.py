"""`VoiceGPT`: its options, network, optimizer, steps and checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_tasks.checkpoint import own_entry
from lit_tasks.console import say
from lit_tasks.distributed import gather
from lit_tasks.errors import UserError, check_choice, check_range
from lit_tasks.files import as_path, check_outputs
from lit_tasks.strategies.fsdp import is_sharding
from lit_tasks.task import Metrics, Task
from lit_tasks.training.base import logs_at
from lit_tasks.training.schedule import RateSchedule
from lit_tasks.voice import verdicts
from lit_tasks.voice.gpt import decoding, files
from lit_tasks.voice.gpt.batches import BERT_WIDTH, TokenBatch
from lit_tasks.voice.gpt.network import IGNORED, SHAPES, Shape, TokenNetwork
from lit_tasks.voice.gpt.optimizer import ScaledAdam
from lit_tasks.voice.versions import SYMBOL_COUNT

if TYPE_CHECKING:
    from schedule_model import LayeredModel

MAKES_NO_SOUND = "A VoiceGPT makes no sound alone. Give it to `lightning speak` as --gpt."
_NEEDS_OUR_DATA = "VoiceGPT takes the clips of datamodules.VoiceTokenDataModule, not those of another loader."


class Corpus(NamedTuple):
    """What the task takes from its data.

    Attributes:
        name: The experiment's, which exports are named after.
        codebook: The digest of the codebook that made the tokens, if that is known.
        counts: How often each token occurs, up to the highest.
        clips: How many clips those are from.
    """

    name: str
    codebook: str | None
    counts: list[int]
    clips: int


class VoiceGPT(Task):
    """Trains the first stage of GPT-SoVITS, which sets the timing and much of the intonation of a text.

    Attributes:
        codebook: The digest of the codebook whose tokens it has learnt, if that is known.
        epochs: How many it has begun, which exports are named after.
    """

    default_datamodule = "datamodules.VoiceTokenDataModule"
    fit_callbacks = ("callbacks.voice_gpt.GPTExport",)
    importers: ClassVar = {"GPT-SoVITS's GPT files": files.imported}
    metric_meanings: ClassVar = {
        "loss": "Cross-entropy of a token; lower is better",
        "top_accuracy": "Share of tokens that were among the three likeliest",
    }
    export_formats = ("gpt-sovits",)
    # The original lists only files that end in .ckpt.
    exports_ckpt: ClassVar[bool] = True
    # A summed loss overflows float16, and each skipped update is one of only a few dozen.
    cuda_precision, cuda_fallback_precision = "bf16-mixed", None
    source_options = ("base", "init_from")
    free_options = Task.free_options | {*source_options}
    handed_back = (*Task.handed_back, "name", "epochs", "codebook", "_base_digest", "_counts")

    def __init__(
        self,
        base: str | Path | None = None,
        *,
        size: str | None = None,
        init_from: str | Path | None = None,
        lr: float = 0.002,
        decay_fraction: float = 0.0,
        dropout: float = 0.1,
        patience: int | None = None,
    ) -> None:
        """
        Args:
            base: s1v3.ckpt, or any GPT file or checkpoint. Training starts from it, and is compared with it.
            size: With no base, train from nothing: "full" is the published network, and "small" and "tiny" suit a CPU.
            init_from: A GPT file or checkpoint whose weights start the run in the base's place.
            lr: ScaledAdam's rate, which is relative to each tensor's size.
            decay_fraction: The last share of the run, over which the rate falls to 0.
            dropout: In the inputs, the attention weights and every branch.
            patience: Stop after this many epochs without a better validation loss.
        """
        super().__init__(patience)
        if size is not None:
            check_choice("model.size", size, tuple(SHAPES))
        check_range("model.lr", lr, 0, ends="(]")
        check_range("model.decay_fraction", decay_fraction, 0, 1)
        check_range("model.dropout", dropout, 0, 1, "[)")
        for name in self.source_options:
            if self.hparams[name] == "":
                raise UserError(f"--model.{name} is empty.")
            if self.hparams[name] is not None:
                self.hparams[name] = os.path.abspath(os.path.expanduser(self.hparams[name]))  # noqa: PTH100, PTH111
        if base is not None:
            self.baseline_name, self.baseline_phrase = "Base model", "the base model"
        self.model: TokenNetwork
        self.name, self.epochs = "voice", 0
        self.codebook: str | None = None
        self._blueprint: dict[str, Any] | None = None
        self._base_digest: str | None = None
        self._counts: list[int] = []

    @property
    def headline_metrics(self) -> list[str]:
        return ["loss", "top3_accuracy"]

    @property
    def curve_metrics(self) -> list[str]:
        return self.headline_metrics

    @property
    def blueprint(self) -> dict[str, Any] | None:
        return self._blueprint

    @property
    def input_spec(self) -> dict[str, Any]:
        return {"neighbours": [self.hparams[name] for name in self.source_options]}

    def adapt_to(self, info: Mapping[str, Any]) -> None:
        """Build the network if no checkpoint has, and check that the data's tokens are those that it knows."""
        if self._blueprint is None:
            self._build()
        if (corpus := info.get("corpus")) is None:
            return
        if len(corpus.counts) > self.model.end:
            raise UserError(f"The data has the token {len(corpus.counts) - 1}, and the network knows {self.model.end}.")
        if None not in (self.codebook, corpus.codebook) and self.codebook != corpus.codebook:
            raise UserError("The network learnt the tokens of another codebook. Give that one as --data.codebook.")
        if self.fitting:
            self.name, self.codebook = corpus.name, corpus.codebook or self.codebook
            self._counts = [*corpus.counts, *[0] * (self.model.end - len(corpus.counts)), corpus.clips]

    def _build(self) -> None:
        base, start, size = (self.hparams[name] for name in ("base", "init_from", "size"))
        if base is None and start is None:
            if size is None:
                raise UserError(
                    f"Give --model.base, such as GPT-SoVITS's pretrained_models/{files.BASE_FILE}, or a --model.size "
                    "to train from nothing."
                )
            self.rebuild(SHAPES[size]._asdict())
            return
        weights = files.read_weights(Path(start or base))
        if size is not None and weights.shape != SHAPES[size]:
            raise UserError(f"{start or base} does not have the --model.size '{size}'. Leave that option out.")
        if base is not None:
            compared = weights if start is None else files.read_weights(Path(base))
            if compared.shape.vocabulary != weights.shape.vocabulary:
                raise UserError(f"{base} and {start} have different numbers of tokens, so they cannot be compared.")
            self._base_digest = compared.digest()
        self.codebook = weights.codebook
        self._adopt(weights.network(self.hparams["dropout"]))

    def layered(self, micro_batch_size: int, length: int | None = None) -> "LayeredModel":
        """Return the network as a chain of layers, with `length` random tokens, for `schedule_model.profile`."""
        from lit_tasks.voice.gpt.layered import layered

        if self._blueprint is None:  # any weights take as long, so no base is read
            self.rebuild(SHAPES[self.hparams["size"] or "full"]._asdict())
        return layered(self.model, micro_batch_size, length)

    def rebuild(self, blueprint: dict[str, Any]) -> None:
        self._adopt(TokenNetwork(Shape(**blueprint), self.hparams["dropout"]))

    def _adopt(self, network: TokenNetwork) -> None:
        self.model, self._blueprint = network.to(self.building_device).train(self.training), network.shape._asdict()

    def setup(self, stage: str) -> None:
        if is_sharding(self._attached):
            raise UserError("ScaledAdam needs each tensor whole, so VoiceGPT is not sharded. Use the strategy ddp.")
        self.adapt_to({})
        self._results: dict[tuple[int, int], dict[str, Any]] = {}
        self._baselines: dict[tuple[int, int], list[float] | None] = {}
        self._base: list[TokenNetwork | None] = []  # in a list, so that it is no submodule

    def configure_optimizers(self) -> Any:
        if self.hparams["decay_fraction"] and self.open_ended and self.trainer.max_steps < 0:
            raise UserError("--model.decay_fraction needs the run's length: --trainer.max_epochs or max_steps.")
        optimizer = ScaledAdam([each for each in self.parameters() if each.requires_grad], self.hparams["lr"])
        return RateSchedule(optimizer, self, self._rate).every_step()

    def _rate(self, epoch: int, batch_idx: int) -> float:
        trainer, rate, fraction = self.trainer, self.hparams["lr"], self.hparams["decay_fraction"]
        if not fraction:
            return rate
        size = trainer.accumulate_grad_batches
        steps = -(-trainer.num_training_batches // size)
        total = min((each for each in (trainer.max_steps, (trainer.max_epochs or 0) * steps) if each > 0), default=0)
        return rate * min(max(1 - (epoch * steps + batch_idx // size) / total, 0) / fraction, 1) if total else rate

    def on_train_start(self) -> None:
        self.train()  # a task that was loaded is in eval mode, and Lightning leaves it so

    def training_step(self, batch: TokenBatch, batch_idx: int) -> Tensor:
        """Return the summed loss, so that a token weighs the same in any batch and on any device."""
        if not isinstance(batch, TokenBatch):
            raise UserError(_NEEDS_OUR_DATA)
        loss, hits = self.model.score(batch)
        tokens = batch.predictions - len(batch.tokens)
        self.track({"loss": loss / batch.predictions, "top3_accuracy": hits / tokens}, batch.predictions)
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.epochs = self.current_epoch + 1
        if logs_at(self.trainer, self.global_step + 1):
            self.log("train/lr", torch.full((), optimizer.param_groups[0]["lr"], device=self.device), on_epoch=False)

    def validation_step(self, batch: TokenBatch, batch_idx: int, dataloader_idx: int = 0) -> None:
        if not isinstance(batch, TokenBatch):
            raise UserError(_NEEDS_OUR_DATA)
        if not (self.scoring or self.trainer.sanity_checking):
            return  # a trial's batches have other sizes, and must not enter the baselines
        key = (dataloader_idx, batch_idx)
        if key not in self._baselines:
            self._baselines[key] = self._baseline(batch)
        counts = [batch.predictions, batch.predictions - len(batch.tokens)]
        sums = list(map(float, self.model.score(batch)))
        self._results[key] = {"counts": counts, "sums": sums, "baseline": self._baselines[key]}

    test_step = validation_step

    def _baseline(self, batch: TokenBatch) -> list[float] | None:
        if self.hparams["base"] is not None:
            self._base = self._base or [self._load_base()]
            return None if self._base[0] is None else list(map(float, self._base[0].score(batch)))
        # With no base, the measure is a guess by how often each token occurred in training.
        logits = (torch.tensor(self._counts or [0] * (self.model.end + 1)) + 0.5).log()
        targets = self.model.targets(batch).flatten().cpu()
        loss = F.cross_entropy(logits.expand(len(targets), -1), targets, ignore_index=IGNORED, reduction="sum")
        return [float(loss), float(torch.isin(targets[targets != self.model.end], logits.topk(3).indices).sum())]

    def _load_base(self) -> TokenNetwork | None:
        path = Path(self.hparams["base"])
        if path.is_file() and (weights := files.read_weights(path)).digest() == self._base_digest:
            return weights.network().to(self.device).eval()
        say(f"Warning: the run's base is not at {path}, so it is not scored. --model.base gives its place.")
        return None

    def on_validation_epoch_end(self) -> None:
        results = [(key[0], result) for rank in gather(self._results) for key, result in rank.items()]
        self._results, self._base = {}, []
        for place in sorted({place for place, _ in results}):
            own = [result for loader, result in results if loader == place]
            baseline = _means(own, "baseline") if all(each["baseline"] for each in own) else {}
            details = {f"baseline/{name}": value for name, value in baseline.items()}
            self.record(_means(own, "sums"), details, dataloader_idx=place)

    on_test_epoch_end = on_validation_epoch_end

    def warnings_about(self, scores: Metrics, review: dict[str, Any], stage: str) -> list[str]:
        remedy = "Speak with the base, or lower --model.lr." if self.hparams["base"] else "Train on more clips."
        return verdicts.against_baseline(self, scores, ["loss"], remedy)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        raise UserError(MAKES_NO_SOUND)

    def generate(
        self,
        phonemes: Tensor,
        prompt: Tensor,
        bert: Tensor | None = None,
        top_k: int = 15,
        top_p: float = 1.0,
        temperature: float = 1.0,
        repetition_penalty: float = 1.35,
        max_tokens: int | None = None,
        seed: int = 0,
    ) -> Tensor:
        """Return the tokens that follow a prompt, without the prompt or the end token.

        Args:
            phonemes: The ids of the prompt's text, and then those of the text to say.
            prompt: The tokens to continue; perhaps none.
            bert: [1024, phonemes] for Mandarin; by default zeros.
            top_k: Draw among so many of the likeliest tokens. 1 is greedy.
            top_p: Draw among the likeliest tokens that have this probability together.
            temperature: Divides the logits.
            repetition_penalty: Lowers the logits of tokens that have occurred, in the prompt too.
            max_tokens: By default 1500, which is a minute.
            seed: Seeds the draws.
        """
        self.adapt_to({})
        sampler = decoding.Sampler(top_k, top_p, temperature, repetition_penalty)
        check_range("max_tokens", max_tokens, 1, 10 * decoding.MOST_TOKENS)
        check_range("seed", seed, 0, 2**63)
        phonemes, prompt = _ids("phonemes", phonemes, SYMBOL_COUNT), _ids("prompt", prompt, self.model.end)
        if not len(phonemes):
            raise UserError("`phonemes` is empty.")
        if bert is not None and bert.shape != (BERT_WIDTH, len(phonemes)):
            raise UserError(f"`bert` has the shape {list(bert.shape)}, and needs [{BERT_WIDTH}, {len(phonemes)}].")
        draws = decoding.seeded_draws(seed, self.model.shape.vocabulary)
        request = decoding.Request(phonemes, bert, max_tokens or decoding.MOST_TOKENS, draws)
        (result,) = decoding.decode(self.model, [request], prompt, sampler)
        if result.stop == "limit" and max_tokens is None:
            say(f"Warning: the sequence had not ended after {request.limit} tokens, and is cut off there.")
        return result.tokens.to(phonemes.device)

    def checkpoint_entry(self) -> dict[str, Any]:
        facts = {"name": self.name, "epochs": self.epochs, "codebook": self.codebook}
        return super().checkpoint_entry() | facts | {"base": self._base_digest, "counts": self._counts}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        entry = own_entry(checkpoint)
        if self.fitting and entry.get("imported"):
            raise UserError("An imported checkpoint has no run to resume. Give it as --model.base.")
        super().on_load_checkpoint(checkpoint)
        self.name, self.epochs, self.codebook = entry["name"], entry["epochs"], entry["codebook"]
        self._base_digest, self._counts = entry["base"], entry["counts"]

    def export_name(self, epochs: int | None = None) -> str:
        return f"{self.name}-e{self.epochs if epochs is None else epochs}.ckpt"

    def export(self, format: str, output: Path, checkpoint: Path | None = None) -> list[Path]:
        """Write to `output`, or if that is a folder or has no suffix, into it under the original's name."""
        check_choice("format", format, self.export_formats)
        self.adapt_to({})
        path = as_path(output)
        if path.is_dir() or not path.suffix:
            path /= self.export_name()
        check_outputs(as_path(output), [path], [checkpoint, *map(self.hparams.get, self.source_options)])
        files.write(path, self.model, self.epochs, self.codebook)
        return [path]


def _means(results: list[dict[str, Any]], role: str) -> dict[str, float]:
    return {
        name: sum(each[role][place] for each in results) / sum(each["counts"][place] for each in results)
        for place, name in enumerate(("loss", "top3_accuracy"))
    }


def _ids(name: str, values: Any, count: int) -> Tensor:
    ids = torch.as_tensor(values)
    if ids.ndim != 1 or (len(ids) and (ids.is_floating_point() or ids.min() < 0 or ids.max() >= count)):
        raise UserError(f"`{name}` must be a 1-D tensor of integers from 0 to {count - 1}.")
    return ids.long()
