"""A codec's training options, checked once."""

from dataclasses import dataclass

from lit_tasks.errors import UserError, check_choice, check_range

# The options that depend on where a run starts, as they are for one that starts from nothing.
DEFAULTS = {"mode": "all", "lr": 3e-4, "commit_weight": 0.03}
# 3e-4 takes Mimi's PESQ from 2.5 to 2.0 in twenty steps.
TUNING_LR = 2e-5


@dataclass(frozen=True)
class Options:
    """The arguments of the same names in `Codec`."""

    mode: str
    init: str
    losses: str
    log_mel: bool
    reconstruction_weight: float
    waveform_weight: float
    adversarial_weight: float
    feature_weight: float
    commit_weight: float
    balancer: bool
    discriminator_start: int
    quantizer_dropout: float | None
    revive_below: float
    lr: float
    betas: list[float]
    weight_decay: float
    lr_decay: float
    ramp_steps: int
    ema_decay: float | None
    pesq: bool

    def __post_init__(self) -> None:
        if self.mode is not None:
            check_choice("model.mode", self.mode, ("all", "decoder"))
        check_choice("model.init", self.init, ("gain", "pytorch"))
        check_choice("model.losses", self.losses, ("soundstream", "encodec"))
        for name in ("reconstruction", "waveform", "adversarial", "feature", "commit"):
            check_range(f"model.{name}_weight", getattr(self, f"{name}_weight"), 0)
        for name in ("discriminator_start", "weight_decay", "ramp_steps"):
            check_range(f"model.{name}", getattr(self, name), 0)
        check_range("model.quantizer_dropout", self.quantizer_dropout, 0, 1)
        check_range("model.revive_below", self.revive_below, 0, 0.5)
        check_range("model.lr", self.lr, 0, ends="()")
        check_range("model.lr_decay", self.lr_decay, 0, 1, "(]")
        check_range("model.ema_decay", self.ema_decay, 0, 1, "()")
        if len(self.betas) != 2:
            raise UserError("--model.betas must be two numbers, such as [0.8,0.99].")
        for beta in self.betas:
            check_range("model.betas", beta, 0, 1, "[)")
        if self.balancer and not self.reconstruction_weight:
            raise UserError("The balancer measures by the reconstruction loss: raise --model.reconstruction_weight.")

    def is_adversarial(self, step: int) -> bool:
        """Steps count from 1."""
        return step >= self.discriminator_start and self.adversarial_weight > 0

    def rate_factor(self, steps_done: int, epochs_done: int) -> float:
        return min((steps_done + 1) / max(self.ramp_steps, 1), 1) * self.lr_decay**epochs_done
