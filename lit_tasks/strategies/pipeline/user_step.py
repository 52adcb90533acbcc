"""The training step of a user's LightningModule, which its `layered` stands in for."""

import inspect
from typing import Any

import lightning
import torch
from torch import Tensor
from torchmetrics import Metric

from lit_tasks.console import say
from lit_tasks.errors import UserError, first_line, listed
from lit_tasks.strategies.pipeline.stages import Stages
from schedule_model import LayeredModel
from schedule_model.running.layered import as_tensors

_BATCH = "A pipeline takes batches of (input, ..., target), which `on_after_batch_transfer` can make from others."


class UserStep:
    """`training_step` computes a whole batch at once, so it cannot run in a pipeline.

    It runs once instead, on `layered`'s example. That shows whether the two agree, and how it logs its loss.
    """

    def __init__(self, module: lightning.LightningModule, model: LayeredModel, stages: Stages) -> None:
        self._module, self._stages, self._loss = module, stages, model.loss
        self._name = type(module).__name__
        self._shapes = [list(tensor.shape[1:]) for tensor in model.inputs]
        self._logs: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []
        mesh = stages.mesh
        example = [stages.setting.place(tensor, mesh.device) for tensor in (*model.inputs, model.target)]
        parts = [part for root in (module, *stages.chunks.values()) for part in root.modules()]
        modes = {part: part.training for part in parts}
        metrics = {name: part for name, part in module.named_modules() if isinstance(part, Metric)}
        unused = {name: metric for name, metric in metrics.items() if not metric.update_called}
        # Dropout would make the two differ. The module itself trains, so that any augmentation of its own shows.
        for part in parts:
            part.training = part is module
        try:
            self._rehearse(mesh.share(0, example))
        finally:
            for part, mode in modes.items():
                part.training = mode
        for name, metric in unused.items():
            if metric.update_called:
                metric.reset()
                say(f"Warning: a pipeline does not call training_step, so the metric '{name}' is not updated in it.")

    def _rehearse(self, batch: list[Tensor]) -> None:
        stages, device = self._stages, self._stages.mesh.device
        output = stages.forward(*batch[:-1])
        if any(tensor.shape[:1] != batch[-1].shape[:1] for tensor in (*batch, *as_tensors(output, "outputs"))):
            raise UserError(
                f"In {self._name}.layered, the inputs, the target and the last layer's outputs must each have a row "
                "for every sample, so that a short batch can be told from its padding."
            )
        forked = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(forked), stages.setting.autocast():
            wanted = self._loss(output, batch[-1])
        with torch.random.fork_rng(forked), stages.setting.autocast():
            loss = self._own_loss(batch)
        names = {weight: name for name, weight in self._module.named_parameters() if weight.requires_grad}
        others = [weight for weight in names if weight not in stages.placement.loose]
        # Layers pass no gradients here, so any that arrives has gone round them.
        gradients = torch.autograd.grad(loss, others, allow_unused=True) if loss.requires_grad and others else ()
        if used := [names[weight] for weight, found in zip(others, gradients, strict=False) if found is not None]:
            raise UserError(
                f"{self._name}.training_step uses {listed(used, 4)} outside the layers that `layered` lists, where a "
                "pipeline cannot train it. Move it into a layer, or a penalty into the optimizer's weight decay."
            )
        rounding = 1e-4 if stages.setting.precision == "32-true" else 2e-2
        if not torch.isclose(loss.float(), wanted.float(), rtol=rounding, atol=1e-7).all():
            raise UserError(
                f"On the example of {self._name}.layered, its layers and loss give {wanted.item():.6g}, and "
                f"training_step gives {loss.item():.6g}. A pipeline trains on the first, so they must agree. "
                "Changes to a batch belong in `on_after_batch_transfer`."
            )

    def _own_loss(self, batch: list[Tensor]) -> Tensor:
        module, logged = self._module, []
        vars(module)["log"] = lambda name, value, *args, **kwargs: logged.append((name, value, args, kwargs))
        try:
            takes_number = len(inspect.signature(module.training_step).parameters) > 1
            result: Any = module.training_step(batch, 0) if takes_number else module.training_step(batch)
            loss = result["loss"] if isinstance(result, dict) else result
            value = loss.item()
        except Exception as error:
            raise UserError(
                f"{self._name}.training_step failed on the example of `layered` ({first_line(error)[:200]}). {_BATCH}"
            ) from error
        finally:
            del vars(module)["log"]
        for name, logged_value, args, kwargs in logged:
            if isinstance(logged_value, Tensor | float) and float(logged_value) == value:
                self._logs.append((name, args, kwargs))
            else:
                say(f"Warning: a pipeline does not call training_step, so '{name}' is not logged. Only the loss is.")
        return loss

    def __call__(self, batch: Any) -> Tensor:
        if not isinstance(batch, tuple | list) or not all(isinstance(part, Tensor) for part in batch):
            raise UserError(f"The batch is not a tuple or list of tensors. {_BATCH}")
        *inputs, target = batch
        if (shapes := [list(tensor.shape[1:]) for tensor in inputs]) != self._shapes:
            raise UserError(
                f"This batch's inputs have samples of the shapes {shapes}, and the example of {self._name}.layered "
                f"has {self._shapes}. A pipeline sends tensors of one shape, so pad or crop the samples to it."
            )
        loss = self._stages.train_on(inputs, [target], lambda *pair: {"loss": self._loss(*pair)})["loss"]
        for name, args, kwargs in self._logs:
            kwargs["batch_size"] = len(target)
            self._module.log(name, loss, *args, **kwargs)
        return loss.clone().requires_grad_()
