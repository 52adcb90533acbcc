"""A pipeline over NCCL: on two GPUs, or with both chunks on the only one."""

from functools import partial

import pytest
import torch

import datamodules
from tests import ranks
from tests.helpers import classifier
from tests.pipeline.parts import VIT, Watcher, largest_difference, plan_for, trainer_for

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu]
MAKE = partial(classifier, **VIT | {"lr": 0.5}, ema_decay=0.9)


def fit(root, plan, precision, saves=(), resume=None):
    torch.backends.cudnn.allow_tf32 = False
    task, watcher = MAKE(), Watcher(*saves)
    options = {"accelerator": "cuda", "precision": precision, "max_epochs": 2, "gradient_clip_val": 0.5}
    data = datamodules.ImageFolderDataModule(root, batch_size=8, num_workers=0)
    trainer_for(plan, callbacks=[watcher], **options).fit(task, data, ckpt_path=resume)
    return task.state_dict()


def fit_and_resume(root, plan, precision):
    return fit(root, plan, precision, [(4, "4.ckpt")]), fit(root, plan, precision, resume="4.ckpt")


# bf16 keeps 8 bits, and a microbatch's gradients are rounded before they are summed.
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 2e-3)])
@pytest.mark.parametrize("schedule", ["interleaved-1f1b", "zb-v"])
def test_a_pipeline_on_cuda_matches_one_process(colours, schedule, precision, tolerance):
    count = min(torch.cuda.device_count(), 2)
    plan = plan_for(MAKE, schedule, ranks=count, chunks_per_rank=2)
    (alone,) = ranks.call(fit, colours, None, precision, ranks=1)
    for weights in ranks.call(fit_and_resume, colours, plan, precision, ranks=count)[0]:
        assert largest_difference(weights, alone) < tolerance
