"""The options that both image tasks take."""

from dataclasses import dataclass

from lit_tasks.errors import UserError, check_choice, check_range
from lit_tasks.vision.optimization import OPTIMIZERS, SCHEDULES
from lit_tasks.vision.preprocessing import INTERPOLATIONS, RESIZE_MODES

MODES = ("auto", "probe", "finetune", "lora")
MAX_IMAGE_SIZE = 4096
# AdamW's peak rate for a pretrained backbone with batch norm, and for one without.
_RATES = {"auto": (1e-4, 3e-5), "probe": (0.0, 0.0), "lora": (3e-4, 1e-4), "finetune": (3e-4, 3e-5)}


@dataclass(frozen=True)
class Options:
    """A checked copy of `ImageTask`'s arguments, which documents each one."""

    backbone: str
    pretrained: bool
    backbone_weights: str | None
    init_from: str | None
    extra_features: list[str] | None
    image_size: int | None
    resize: str
    interpolation: str
    crop_fraction: float
    white_level: int | None
    mode: str
    refine_share: float
    lora_rank: int
    lora_targets: list[str] | None
    optimizer: str
    lr: float | None
    momentum: float
    weight_decay: float | None
    schedule: str
    ema_decay: float | None

    def __post_init__(self) -> None:
        check_range("model.image_size", self.image_size, 8, MAX_IMAGE_SIZE)
        check_choice("model.resize", self.resize, RESIZE_MODES)
        check_choice("model.interpolation", self.interpolation, INTERPOLATIONS)
        check_range("model.crop_fraction", self.crop_fraction, 0.1, 1)
        check_range("model.white_level", self.white_level, 1)
        check_choice("model.mode", self.mode, MODES)
        check_range("model.refine_share", self.refine_share, 0, 1, "(]")
        check_range("model.lora_rank", self.lora_rank, 1, 1024)
        check_choice("model.optimizer", self.optimizer, OPTIMIZERS)
        check_range("model.lr", self.lr, 0, 1e30)
        check_range("model.momentum", self.momentum, 0, 1, "[)")
        check_range("model.weight_decay", self.weight_decay, 0)
        check_choice("model.schedule", self.schedule, SCHEDULES)
        check_range("model.ema_decay", self.ema_decay, 0, 1, "()")
        if self.crop_fraction != 1 and self.resize != "crop":
            raise UserError("--model.crop_fraction applies only with --model.resize crop.")
        if self.lora_targets is not None and self.mode != "lora":
            raise UserError("--model.lora_targets applies only with --model.mode lora.")
        if self.extra_features and self.mode == "finetune":
            raise UserError("--model.extra_features are for the probe to choose among, and fine-tuning has no probe.")
        if self.extra_features and len(set(self.extra_features)) < len(self.extra_features):
            raise UserError("--model.extra_features names one twice.")
        if self.mode == "probe" and (self.lr is not None or self.ema_decay is not None):
            raise UserError("--model.mode probe solves for the head directly, so it takes no lr or ema_decay.")

    @property
    def from_scratch(self) -> bool:
        return not self.pretrained and self.backbone_weights is None and self.init_from is None

    @property
    def effective_mode(self) -> str:
        """Random features are not worth probing, so "auto" trains such a backbone whole."""
        return "finetune" if self.mode == "auto" and self.from_scratch else self.mode

    def peak_rate(self, batch_normalised: bool) -> float:
        """Return `lr`, or a rate that suits the mode. Batch-normalised networks bear more than transformers do."""
        if self.lr is not None:
            return self.lr
        if self.from_scratch:
            return 0.03 if self.optimizer == "sgd" else 1e-3
        with_batch_norm, without = _RATES[self.mode]
        return (with_batch_norm if batch_normalised else without) * (10 if self.optimizer == "sgd" else 1)
