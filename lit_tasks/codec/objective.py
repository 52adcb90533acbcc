"""One pass's losses, and the gradients that the generator and the discriminators take from them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.adversarial import adversarial_terms
from lit_tasks.codec.options import Options
from lit_tasks.codec.spectra import AcademiCodecMelLoss, LogMelLoss
from lit_tasks.runtime.distributed import rank_of_ranks, sum_over_ranks

_BALANCED = ("reconstruction", "adversarial", "feature")
_BALANCER_DECAY = 0.99


class Losses(NamedTuple):
    """`figures` are for logging. The gradient of `proxy` is each network's gradient of its own loss."""

    figures: dict[str, Tensor]
    proxy: Tensor


class Objective(nn.Module):
    """Both sides' losses from the same verdicts, so that no discriminator runs twice on a signal."""

    gradient_sizes: Tensor

    def __init__(self, rate: int, options: Options) -> None:
        super().__init__()
        self._options = options
        windows = [64, 128, 256, 512, 1024] + [2048] * (options.losses == "encodec")
        self.mel = LogMelLoss(rate, [64, 256, 1024]) if options.log_mel else AcademiCodecMelLoss(rate, windows)
        # Running means of the norm of each balanced term's gradient; zero until it has been measured.
        self.register_buffer("gradient_sizes", torch.zeros(len(_BALANCED)))

    def reconstruction(self, audio: Tensor, reconstruction: Tensor) -> Tensor:
        with torch.autocast(audio.device.type, enabled=False):
            return self._options.waveform_weight * F.mse_loss(reconstruction, audio) + self.mel(audio, reconstruction)

    def forward(
        self, families: nn.Module, audio: Tensor, reconstruction: Tensor, commit: Tensor, step: int, scale: Tensor
    ) -> Losses:
        """
        Args:
            families: The discriminators.
            audio: The input.
            reconstruction: The generator's output, with its graph.
            commit: The quantizer's loss, with its graph.
            step: The number of this step, from 1.
            scale: The factor that keeps fp16 gradients from vanishing, or 1.
        """
        options, adversarial = self._options, self._options.is_adversarial(step)
        soundstream = options.losses == "soundstream"
        made = reconstruction.detach().requires_grad_()
        terms = {"reconstruction": self.reconstruction(audio, made)}
        if adversarial or (soundstream and options.feature_weight):
            judged = adversarial_terms(families, audio, made, learning=adversarial)
            terms |= {"adversarial": judged["adversarial"]} if adversarial else {}
            terms["feature"] = judged["feature"] + judged["logit_mse"] if soundstream else judged["feature"]
        weights = {name: getattr(options, f"{name}_weight") for name in terms}
        total = torch.stack([weights[name] * term for name, term in terms.items()]).sum()

        def gradient_of(loss: Tensor) -> Tensor:
            # Asking for the waveform's alone spares the discriminators' weight gradients.
            with torch.autocast(audio.device.type, enabled=False):
                return torch.autograd.grad(loss * scale, made, retain_graph=True)[0] / scale

        if options.balancer and len(terms) > 1:
            gradient = self._balanced({name: gradient_of(term) for name, term in terms.items()}, weights)
        else:
            gradient = gradient_of(total)
        proxy = (reconstruction * gradient).sum() + options.commit_weight * commit
        figures = {"loss": total + options.commit_weight * commit, "commit_loss": commit}
        figures |= {f"{name}_loss": term for name, term in terms.items()}
        if adversarial:
            figures["discriminator_loss"] = options.adversarial_weight * judged["hinge"]
            proxy = proxy + figures["discriminator_loss"]
        return Losses({name: figure.detach() for name, figure in figures.items()}, proxy)

    def _balanced(self, gradients: dict[str, Tensor], weights: dict[str, float]) -> Tensor:
        """Give each term's gradient the usual size of the reconstruction's, times its weight."""
        zero = self.gradient_sizes.new_zeros(())
        norms = torch.stack([gradients[name].norm() if name in gradients else zero for name in _BALANCED])
        norms, sizes = sum_over_ranks(norms) / rank_of_ranks()[1], self.gradient_sizes
        updated = torch.where(sizes > 0, sizes.lerp(norms, 1 - _BALANCER_DECAY), norms)
        sizes.copy_(torch.where(norms.isfinite(), updated, sizes))  # an overflow in fp16 only skips its step
        factors = dict(zip(_BALANCED, sizes[0] / sizes.clamp(min=1e-12), strict=True))
        return torch.stack([weights[name] * factors[name] * part for name, part in gradients.items()]).sum(0)
