"""The first release's checkpoints hold no scheduler, and must resume at the rates that it would have used."""

import shutil

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.helpers import checkpoint
from tests.stored.test_formats import FILES, last

# Of the next three steps, as the first release took them. The codec's step has two optimizers.
RATES = {
    "classify": [8.55017857e-05, 6.94428299e-05, 5.05e-05],
    "regress": [1.515e-05, 1.13065372e-05, 7.725e-06],
    "codec": [0.0002997] * 4 + [0.0002994003] * 2,
    "voice": [0.00499875008, 0.00499812523, 0.00499812523],
}


@pytest.mark.parametrize("name", RATES)
def test_a_run_resumes_at_the_right_rate(run, name):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)
    used = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: used.append(optimizer.param_groups[0]["lr"])):
        run("fit", "--ckpt_path", last(name), "--trainer.max_steps", checkpoint(name)["global_step"] + 3)
    assert used == pytest.approx(RATES[name], rel=1e-7)
