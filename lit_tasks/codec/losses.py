"""One pass's reconstruction and GAN losses, and the generator's and the discriminators' gradients of them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_tasks.codec.networks.discriminators import DiscriminatorOutput
from lit_tasks.codec.options import Options
from lit_tasks.codec.spectra import AcademiCodecMelLoss, LogMelLoss
from lit_tasks.distributed import rank_of_ranks, sum_over_ranks

_BALANCED = ("reconstruction", "adversarial", "feature")
_BALANCER_DECAY = 0.99


class Losses(NamedTuple):
    """`metrics` are for logging. The gradient of `proxy` is each network's gradient of its own loss."""

    metrics: dict[str, Tensor]
    proxy: Tensor


class CodecLoss(nn.Module):
    """Both sides' losses from the same discriminator outputs, so that no discriminator runs twice on a signal."""

    gradient_sizes: Tensor

    def __init__(self, rate: int, options: Options) -> None:
        super().__init__()
        self.options = options
        windows = [64, 128, 256, 512, 1024] + [2048] * (options.losses == "encodec")
        self.mel = LogMelLoss(rate, [64, 256, 1024]) if options.log_mel else AcademiCodecMelLoss(rate, windows)
        # Running means of the norm of each balanced term's gradient; zero until it has been measured.
        self.register_buffer("gradient_sizes", torch.zeros(len(_BALANCED)))

    def reconstruction(self, audio: Tensor, reconstruction: Tensor) -> Tensor:
        with torch.autocast(audio.device.type, enabled=False):
            return self.options.waveform_weight * F.mse_loss(reconstruction, audio) + self.mel(audio, reconstruction)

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
        options, adversarial = self.options, self.options.is_adversarial(step)
        soundstream = options.losses == "soundstream"
        fake = reconstruction.detach().requires_grad_()
        terms = {"reconstruction": self.reconstruction(audio, fake)}
        if adversarial or (soundstream and options.feature_weight):
            gan = adversarial_terms(families, audio, fake, learning=adversarial)
            terms |= {"adversarial": gan["adversarial"]} if adversarial else {}
            terms["feature"] = gan["feature"] + gan["logit_mse"] if soundstream else gan["feature"]
        weights = {name: getattr(options, f"{name}_weight") for name in terms}
        total = torch.stack([weights[name] * term for name, term in terms.items()]).sum()

        def gradient_of(loss: Tensor) -> Tensor:
            # Asking for the waveform's alone spares the discriminators' weight gradients.
            with torch.autocast(audio.device.type, enabled=False):
                return torch.autograd.grad(loss * scale, fake, retain_graph=True)[0] / scale

        if options.balancer and len(terms) > 1:
            gradient = self._balanced({name: gradient_of(term) for name, term in terms.items()}, weights)
        else:
            gradient = gradient_of(total)
        proxy = (reconstruction * gradient).sum() + options.commit_weight * commit
        metrics = {"loss": total + options.commit_weight * commit, "commit_loss": commit}
        metrics |= {f"{name}_loss": term for name, term in terms.items()}
        if adversarial:
            metrics["discriminator_loss"] = options.adversarial_weight * gan["hinge"]
            proxy = proxy + metrics["discriminator_loss"]
        return Losses({name: figure.detach() for name, figure in metrics.items()}, proxy)

    def _balanced(self, gradients: dict[str, Tensor], weights: dict[str, float]) -> Tensor:
        """Give each term's gradient the usual size of the reconstruction's, times its weight."""
        zero = self.gradient_sizes.new_zeros(())
        norms = torch.stack([gradients[name].norm() if name in gradients else zero for name in _BALANCED])
        norms, sizes = sum_over_ranks(norms) / rank_of_ranks()[1], self.gradient_sizes
        updated = torch.where(sizes > 0, sizes.lerp(norms, 1 - _BALANCER_DECAY), norms)
        sizes.copy_(torch.where(norms.isfinite(), updated, sizes))  # an overflow in fp16 only skips its step
        factors = dict(zip(_BALANCED, sizes[0] / sizes.clamp(min=1e-12), strict=True))
        return torch.stack([weights[name] * factors[name] * part for name, part in gradients.items()]).sum(0)


# Far below any real feature map's mean size, so that it changes nothing but a division by zero.
_FLOOR = 1e-8


class _RelativeDistance(torch.autograd.Function):
    """mean|fake - real| / mean|real|, in fewer passes over these large maps than autograd would take."""

    @staticmethod
    def forward(context: Any, fake: Tensor, real: Tensor) -> Tensor:
        difference = fake - real
        direction = difference.sign()
        distance = difference.abs_().sum(dtype=torch.float32)
        size = torch.abs(real, out=difference).sum(dtype=torch.float32).clamp(min=_FLOOR * real.numel())
        context.save_for_backward(direction, size)
        return distance / size

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        direction, size = context.saved_tensors
        return direction * (gradient / size), None


def member_terms(real: DiscriminatorOutput, fake: DiscriminatorOutput) -> dict[str, Tensor]:
    """Return one member's losses. Only "hinge" is for its own weights."""
    real_logits, fake_logits = real.logits.float(), fake.logits.float()
    distances = [_RelativeDistance.apply(a, b.detach()) for a, b in zip(fake.features, real.features, strict=True)]
    return {
        "adversarial": F.relu(1 - fake_logits).mean(),
        "feature": torch.stack(distances).mean(),
        "logit_mse": F.mse_loss(fake_logits, real_logits.detach()),
        "hinge": F.relu(1 - real_logits).mean() + F.relu(1 + fake_logits).mean(),
    }


def adversarial_terms(families: Any, audio: Tensor, reconstruction: Tensor, learning: bool) -> dict[str, Tensor]:
    """Average `member_terms` over each family, then over the families. Each member runs once on each signal."""

    def terms_of(member: nn.Module) -> dict[str, Tensor]:
        with torch.set_grad_enabled(learning):
            real = member(audio)
        return member_terms(real, member(reconstruction))

    return _mean([_mean([terms_of(member) for member in members]) for members in families.values()])


def _mean(terms: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([each[name] for each in terms]).mean() for name in terms[0]}
