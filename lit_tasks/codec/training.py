"""How a codec trains and validates."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

from lit_tasks.checkpoint import own_entry
from lit_tasks.codec.metrics import Validation, require_pesq
from lit_tasks.codec.networks.quantizer import perplexity
from lit_tasks.codec.task import CodecTask
from lit_tasks.console import progress, say
from lit_tasks.distributed import copy_from_first_rank, rank_of_ranks
from lit_tasks.errors import UserError
from lit_tasks.training.allocator import keep_freed_memory, release_freed_memory
from lit_tasks.training.manual import ManualSteps

# With fewer, k-means fits its sample so well that the later codebooks start far too small.
_VECTORS_AN_ENTRY = 8


class Codec(CodecTask):
    """A SoundStream or EnCodec audio codec, trained against STFT, period and scale discriminators.

    A batch is audio [B, 1, T] at `sample_rate`, alone, first in a tuple, or under "audio" in a dictionary.
    """

    _validation: Validation | None = None

    def configure_callbacks(self) -> list[Any]:
        # Lightning is about to refuse its clipping and accumulation flags, which `ManualSteps` honours.
        self.automatic_optimization = self.fitting
        return []

    def setup(self, stage: str) -> None:
        self.automatic_optimization = False
        super().setup(stage)
        self.built()
        if self.options.pesq:
            require_pesq()
        if stage == "fit":
            if self.trainer.global_step == 0:
                self.ema.reset()
            self.ema.show_training_weights()  # the same Trainer may be going on after an earlier fit

    def configure_optimizers(self) -> Any:
        optimizers = self.make_optimizers()
        return optimizers, [LambdaLR(optimizer, lambda done: self._rate_factor(done)) for optimizer in optimizers]

    def make_optimizers(self) -> list[torch.optim.Optimizer]:
        options, (first, second) = self.options, self.options.betas
        return [
            torch.optim.AdamW(part.parameters(), options.lr, (first, second), 1e-8, options.weight_decay, fused=True)
            for part in (self.generator, self.discriminators)
        ]

    def _rate_factor(self, steps_done: int) -> float:
        # The schedulers move on after each step, so after an epoch's last they set the next epoch's rate.
        return self.options.rate_factor(steps_done, self.current_epoch + self.trainer.is_last_batch)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self.fitting and own_entry(checkpoint).get("imported"):
            # Adam's moments come from the file. The rest of the optimizers' state follows from this run's options.
            steps = checkpoint["global_step"]
            rate = self.options.lr * self.options.rate_factor(steps, checkpoint["epoch"])
            for saved, fresh in zip(checkpoint["optimizer_states"], self.make_optimizers(), strict=True):
                (group,) = fresh.state_dict()["param_groups"]
                saved["param_groups"] = [group | {"lr": rate, "initial_lr": self.options.lr}]
            checkpoint["lr_schedulers"] = [{"last_epoch": steps, "lr_lambdas": [None]} for _ in range(2)]

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.device.type == "cpu":
            keep_freed_memory()
        self.train().zero_grad()
        quantizer = self.generator.quantizer
        quantizer.forget_passes()
        if self.global_step == 0 or quantizer.started() < len(quantizer.codebooks):
            self._start_codebooks()

    def on_train_end(self) -> None:
        super().on_train_end()
        release_freed_memory()

    @torch.no_grad()
    def _start_codebooks(self) -> None:
        """Give new codebooks their entries by k-means over many batches, and fit the statistics to this run."""
        trainer, quantizer, shape = self.trainer, self.generator.quantizer, self.generator.shape
        unstarted = [codebook for codebook in quantizer.codebooks if not codebook.inited]
        random = torch.Generator().manual_seed(0)
        batches = self._first_batches(random)
        audio = next(batches)
        self._check_length(audio)
        frames = len(audio) * -(-audio.shape[-1] // shape.hop)
        if unstarted and trainer.is_global_zero:
            count = -(-_VECTORS_AN_ENTRY * shape.codebook_size // frames)
            sample = progress(itertools.islice(batches, count), "Starting the codebooks", count, "batch")
            latents = [self.generator.encoder(batch).transpose(0, 1).flatten(1) for batch in sample]
            quantizer.start(torch.cat(latents, 1)[None], random)
        batches_a_step = int(min(trainer.accumulate_grad_batches, trainer.num_training_batches))
        for codebook in quantizer.codebooks if self.global_step == 0 else unstarted:
            codebook.assume_even_use(frames * trainer.world_size * batches_a_step)
        copy_from_first_rank(quantizer.state_dict().values())

    def _first_batches(self, random: torch.Generator) -> Iterator[Tensor]:
        """Yield training audio without end. Each repeat is shifted, which gives the encoder new frames."""
        loader = self.trainer.train_dataloader
        if isinstance(loader, DataLoader) and loader.persistent_workers and loader.batch_sampler is not None:
            # Its workers are busy with the epoch that is about to begin.
            loader = DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, collate_fn=loader.collate_fn)
        for batch in itertools.cycle(loader):  # type: ignore[arg-type]
            audio = _audio_of(batch).to(self.device)
            yield audio.roll(int(torch.randint(audio.shape[-1], (), generator=random)), -1)

    def _check_length(self, audio: Tensor) -> None:
        needed = max((*self.discriminator_config.stft_sizes, *self.discriminator_config.periods), default=1)
        if audio.shape[-1] < needed:
            raise UserError(
                f"The discriminators need segments of {needed} samples, and these have {audio.shape[-1]}. "
                f"Raise --data.segment_seconds to {needed / self.sample_rate + 0.005:.2f}."
            )

    def _draw_codebooks(self, examples: int) -> tuple[int, Tensor | None]:
        """Return how many codebooks this step runs, the same on every rank, and how many each example keeps."""
        shape, dropout = self.generator.shape, self.options.quantizer_dropout
        if dropout is None:
            drawn = np.random.default_rng(self.global_step).choice(shape.bandwidths)
            return shape.codebooks_at(drawn), None
        fewer = torch.randint(1, shape.codebooks + 1, (examples,), device=self.device)
        return shape.codebooks, torch.where(torch.rand(examples, device=self.device) < dropout, fewer, shape.codebooks)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        audio, step, steps = _audio_of(batch), self.global_step + 1, ManualSteps(self)
        self._check_length(audio)
        quantizer, options = self.generator.quantizer, self.options
        reconstruction, commit = self.generator(audio, *self._draw_codebooks(len(audio)))
        losses = self.objective(self.discriminators, audio, reconstruction, commit, step, steps.loss_scale())
        spread = perplexity(torch.stack([codebook.cluster_size for codebook in quantizer.codebooks])).min()
        self.track(losses.metrics | {"codebook_perplexity": spread}, len(audio))
        if not steps.backward(losses.proxy, batch_idx):
            return
        if step == options.discriminator_start > 1 and options.is_adversarial(step):
            say(f"Step {step}: the warm-up is over, and the discriminators train from here on.")
        for_generator, for_discriminators = self.optimizers()  # type: ignore[attr-defined]
        steps.step(for_generator, [for_discriminators] if options.is_adversarial(step) else [])
        with torch.autocast(self.device.type, enabled=False):
            quantizer.update(options.revive_below)
        if options.ema_decay is not None:
            self.ema.update_average(options.ema_decay)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        ManualSteps(self).clip(optimizer)

    def on_validation_start(self) -> None:
        self._validation = None
        if self.trainer.sanity_checking:
            return  # the codebooks get their entries only when training starts
        self.generator.quantizer.require_started(self.generator.shape.codebooks)
        self._validation = Validation(self.generator, self.objective, self.options.pesq)
        if self.fitting:
            self.ema.show_average()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        if (validation := self._validation) is None:
            return
        named = isinstance(batch, dict) and {"index", "name"} <= batch.keys()
        for row, audio in enumerate(_audio_of(batch).split(1)):
            key = (int(batch["index"][row]), 0) if named else (len(validation), rank_of_ranks()[0])
            validation.add(key, batch["name"][row] if named else f"Clip {len(validation) + 1}", audio)

    def on_validation_epoch_end(self) -> None:
        if self._validation is None:
            return
        metrics, details, review = self._validation.results("test" if self.trainer.testing else "val")
        self._validation, options = None, self.options
        loss = (
            options.reconstruction_weight * metrics["reconstruction_loss"]
            + options.commit_weight * metrics["commit_loss"]
        )
        self.record({"loss": loss} | metrics, details, review)
        if self.fitting:
            self.ema.show_training_weights()

    def on_test_start(self) -> None:
        self.on_validation_start()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Return the batch's audio as all the codebooks reconstruct it."""
        return self(_audio_of(batch))

    def on_fit_end(self) -> None:
        self.ema.show_average()


def _audio_of(batch: Any) -> Tensor:
    audio = batch["audio"] if isinstance(batch, dict) else batch[0] if isinstance(batch, list | tuple) else batch
    if audio.ndim != 3 or audio.shape[1] != 1:
        raise UserError(f"A codec's batch is audio of the shape [batch, 1, samples], not {list(audio.shape)}.")
    return audio.float()
