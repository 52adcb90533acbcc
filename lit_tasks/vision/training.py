"""How the image tasks train and validate."""

import contextlib
import math
from abc import abstractmethod
from typing import Any

import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn

from lit_tasks.distributed import copy_from_first_rank, data_share
from lit_tasks.errors import UserError
from lit_tasks.strategies.pipeline import stages_of
from lit_tasks.task import Metrics
from lit_tasks.training import private
from lit_tasks.vision.batches import Batch, Collector, unpack
from lit_tasks.vision.optimization import make_optimizer, rate_factor
from lit_tasks.vision.probe import BLOCK_ROWS, fit_probe
from lit_tasks.vision.task import ImageTask

_DEFAULT_EPOCHS = 10
_REFINING_EPOCHS_ON_CPU = 2
# The first gradients through a probed head are large, and unclipped they undo more than a short run can fix.
_REFINING_GRADIENT_NORM = 1.0


class ImageTraining(ImageTask):
    """The base of `ImageClassifier` and `ImageRegressor`.

    In every mode but "finetune", the first epoch is the probe: its steps only cache features, and the head is solved
    after the last of them.
    """

    cuda_precision = "bf16-mixed"
    _peak_rate: float
    _usual_timing: dict[str, Any]

    @abstractmethod
    def _encode(self, targets: Tensor) -> Tensor:
        """Turn a batch's targets into floats [B, K], as `_loss` takes them."""

    @abstractmethod
    def _loss(self, outputs: Tensor, encoded: Tensor) -> Tensor: ...

    def _probe_loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        return self._loss(outputs, encoded)

    @abstractmethod
    def _batch_metrics(self, outputs: Tensor, encoded: Tensor) -> dict[str, Tensor]:
        """Return the batch means that are tracked beside the training loss."""

    @abstractmethod
    def _evaluate(self, outputs: Tensor, targets: Tensor, stage: str) -> tuple[Metrics, Metrics, dict[str, Any]]:
        """Score a whole split on the CPU, for `record`."""

    def _mix(self, images: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        return images, encoded

    def _strata(self, encoded: Tensor) -> Tensor:
        return encoded.new_zeros(len(encoded), dtype=torch.long)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit":
            return
        self.adapt_to(None)  # our data modules have done this already, with their labels
        self._features.clear()
        if self.trainer.global_step == 0:
            self.ema.reset()
        self.ema.show_training_weights()  # the same Trainer may be going on after an earlier fit
        if self._probes and any(isinstance(callback, WeightAveraging) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            raise UserError("Lightning's WeightAveraging would average the probe away. Use --model.ema_decay.")

    def epoch_label(self) -> str:
        return super().epoch_label() + (" (probe)" if self.is_probe_epoch(self.current_epoch) else "")

    @property
    def planned_epochs(self) -> float:
        """The Trainer's max_epochs, or else a length that suits the mode and the device and reaches max_steps."""
        trainer = self.trainer
        if self.asked_epochs is not None:
            return math.inf if self.asked_epochs == -1 else self.asked_epochs
        usual = self._probes + _DEFAULT_EPOCHS
        if self.fact("mode") == "auto" and trainer.strategy.root_device.type == "cpu":
            usual = 1 if self._probe_leaves_little_to_learn else 1 + _REFINING_EPOCHS_ON_CPU
        steps = -(-trainer.num_training_batches // trainer.accumulate_grad_batches)
        return max(usual, math.ceil(trainer.max_steps / steps)) if math.isfinite(steps) else usual

    @property
    def _probe_leaves_little_to_learn(self) -> bool:
        return False

    def reason_to_stop(self, epochs_done: int) -> str | None:
        if epochs_done == 0 or epochs_done == self.trainer.max_epochs:
            return None
        if self.fact("mode") == "probe":
            return "the probe is solved"
        if self.fact("mode") == "auto" and self.best and self.best["scores"][self.monitor] == self.perfect_score:
            return f"{self.monitor} cannot get any better"
        if epochs_done >= self.planned_epochs == 1:
            return "the probe fits the training photos, so refining would gain little; --trainer.max_epochs 3 tries it"
        if epochs_done >= self.planned_epochs:
            return f"{epochs_done} epochs is the default for this mode and device; --trainer.max_epochs sets another"
        return super().reason_to_stop(epochs_done)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        options = self.options
        self._peak_rate = options.peak_rate(any(isinstance(layer, nn.BatchNorm2d) for layer in self.modules()))
        optimizer = make_optimizer(options.optimizer, self.parameters(), options.momentum, options.weight_decay)
        private.unscale_before_stepping(optimizer)
        return optimizer

    def on_train_start(self) -> None:
        super().on_train_start()
        # A probed head fits the features as they are, and batch statistics or dropout would shift them.
        self.train().network.backbone.train(not self._probes)
        self._usual_timing = private.validation_timing(self.trainer)
        self.on_train_epoch_start()  # a run resumed in mid-epoch is not told that the epoch starts

    def on_train_epoch_start(self) -> None:
        # However seldom the Trainer validates, the finished probe and the final weights must be candidates for best.
        skipped = (self.current_epoch + 1) % (self._usual_timing["check_val_every_n_epoch"] or 1) != 0
        must = self.is_probe_epoch(self.current_epoch) or (skipped and self.current_epoch + 1 == self.planned_epochs)
        private.set_validation_timing(self.trainer, self._usual_timing, only_at_the_end=must)

    def _unpack(self, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
        images, targets, index = unpack(batch)
        fast = self.device.type in ("cpu", "cuda")
        return images.contiguous(memory_format=torch.channels_last) if fast else images, targets, index

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets, index = self._unpack(batch)
        assert targets is not None
        encoded = self._encode(targets)
        if self.is_probe_epoch(self.current_epoch):
            with torch.no_grad():
                self._collect(self._features, self.network.features(images), encoded, index)
            if self.trainer.is_last_batch:
                self._solve_probe()
                self._features.clear()
            return self.network.head.bias.sum() * 0  # DDP and the gradient scaler need a backward pass
        self._set_rate(batch_idx)
        images, mixed = self._mix(images, encoded)
        if stages := stages_of(self.trainer):
            metrics = stages.train_on([images], [mixed, encoded], self._microbatch_metrics)
            self.track(metrics, len(images) * stages.leads)
            return metrics["loss"].clone().requires_grad_()
        try:
            outputs, auxiliary = self.network.with_auxiliary(images)
        except ValueError as error:
            if len(images) > 1:
                raise
            raise UserError("This backbone's batch norm cannot train on one image. Raise --data.batch_size.") from error
        loss = self._loss(outputs, mixed)
        self.track({"loss": loss} | self._batch_metrics(outputs.detach(), encoded), len(images))
        return sum((weight * self._loss(extra.float(), mixed) for weight, extra in auxiliary), loss)

    def _microbatch_metrics(self, outputs: Tensor, mixed: Tensor, encoded: Tensor) -> dict[str, Tensor]:
        return {"loss": self._loss(outputs, mixed)} | self._batch_metrics(outputs.detach(), encoded)

    def _collect(self, collector: Collector, values: Tensor, targets: Tensor, index: Tensor | None) -> None:
        stages = stages_of(self.trainer)
        if stages is None or stages.leads:
            collector.add(values, targets, index)

    def _set_rate(self, batch_idx: int) -> None:
        epoch, epochs = self.current_epoch - self._probes, max(self.planned_epochs - self._probes, 1)
        factor = rate_factor(self.options.schedule, epoch, batch_idx, self.trainer.num_training_batches, epochs)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self._peak_rate * factor
        if self.options.from_scratch:
            self.network.hasten_statistics(self.global_step)

    def _solve_probe(self) -> None:
        features, encoded, _ = (part.to(self.device) for part in self._features.gathered())
        if not all(rows.isfinite().all() for rows in features.split(BLOCK_ROWS)):
            raise self._diverged("The backbone's features are not finite")
        head = self.network.head
        # Separate outputs share a mean, which must not weaken each of them against the penalty.
        separate = 1 if self._uses_softmax else head.out_features
        with torch.autocast(self.device.type, enabled=False):
            with torch.enable_grad():
                solution = fit_probe(
                    features, encoded, self._strata(encoded), lambda *pair: self._probe_loss(*pair) * separate
                )
            with torch.no_grad():
                for parameter, value in zip((head.weight, head.bias), solution, strict=True):
                    agreed = self.trainer.strategy.broadcast(value.cpu())
                    if parameter.numel():  # in a pipeline, only the last rank has the head
                        parameter.copy_(agreed)
                self._means.reset()
                for rows, wanted in zip(features.split(BLOCK_ROWS), encoded.split(BLOCK_ROWS), strict=True):
                    outputs = head(rows)
                    self.track({"loss": self._loss(outputs, wanted)} | self._batch_metrics(outputs, wanted), len(rows))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.is_probe_epoch(self.current_epoch):
            optimizer.zero_grad(set_to_none=True)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if self.is_probe_epoch(self.current_epoch):
            return
        if gradient_clip_val is None and self._probes:
            gradient_clip_val = _REFINING_GRADIENT_NORM
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.options.ema_decay is not None and not self.is_probe_epoch(self.current_epoch):
            self.ema.update_average(self.options.ema_decay)

    def on_validation_start(self) -> None:
        self._outputs.clear()
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            if self._features.in_use():
                self._solve_probe()  # a limit has cut into the probe's epoch
            self._share_statistics()
            self.ema.show_average()

    def _share_statistics(self) -> None:
        """Every rank scores, and ends with, the batch-norm statistics that the checkpoint holds."""
        if data_share(self.trainer.strategy)[1] == self.trainer.world_size:
            copy_from_first_rank(self.ema.statistics())

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        images, targets, index = self._unpack(batch)
        assert targets is not None
        # A run's scores are to be those that `predict` and the exports give, whatever precision trains it.
        with torch.autocast(self.device.type, enabled=False) if self.fitting else contextlib.nullcontext():
            self._collect(self._outputs, self.network(images), targets, index)

    def on_validation_epoch_end(self) -> None:
        outputs, targets, index = self._outputs.gathered()
        self._outputs.clear()
        if not outputs.isfinite().all():
            raise self._diverged(f"The network's outputs are not finite after step {self.global_step}")
        metrics, details, review = self._evaluate(outputs, targets, "test" if self.trainer.testing else "val")
        self.record(metrics, details, review | {"index": index})
        if self.trainer.state.fn == "fit":
            if self.improved and self._probes:
                self.ema.keep_as_best()
            self.ema.show_training_weights()

    def on_test_start(self) -> None:
        self._outputs.clear()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return probabilities [B, classes], or predictions [B, targets] in the user's units."""
        return self.answers(self.network(self._unpack(batch)[0]))

    def on_train_end(self) -> None:
        private.set_validation_timing(self.trainer, self._usual_timing)
        if not self._validated and self._features.in_use():
            self._solve_probe()
        self._share_statistics()
        self.ema.gather_shards()

    def on_fit_end(self) -> None:
        self.ema.show_best()
