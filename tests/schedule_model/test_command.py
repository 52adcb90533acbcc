"""`simulate` and `plan` through the real command."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from schedule_model import Plan, Schedule, make_schedule
from tests.helpers import REPOSITORY, write

TIMES = "simulate --schedule 1f1b --ranks 2 --microbatches 4 --forward 1 --backward 2"
SHAPE = "--layers 12 --hidden_size 2048 --heads 16 --sequence_length 2048 --hardware a100-40gb"
MINDSPEED = "--mindspeed PP1_TP2_MBS2_MODULE.json --layers 8 --hidden_size 4096 --sequence_length 2048"
MODULES = {name: {"time": 1.0} for name in ("embedding", "0", "final_layernorm", "output_layer", "loss")}
MODULES |= {"forward_step_time": 5, "backward_step_time": 10}


@pytest.fixture
def schedule(run):
    write(Path("PP1_TP2_MBS2_MODULE.json"), json.dumps(MODULES))
    return lambda line, status=0: run("schedule", *shlex.split(line), status=status)


def test_simulate_prints_and_writes(schedule):
    line = "simulate --schedule interleaved-1f1b --ranks 4 --chunks_per_rank 2 --microbatches 16 --forward 1000"
    line += " --backward 2000 --comm 300"
    assert "step time     109200\n" in schedule(f"{line} --output order.csv a.svg").out
    assert json.loads(schedule(f"{line} --send blocking --json").out)["makespan"] == 122800
    assert Schedule.load("order.csv") == make_schedule("interleaved-1f1b", 4, 2, microbatches=16)
    assert "109200" in schedule("simulate --schedule order.csv --forward 1000 --backward 2000 --comm 300").out
    assert "of 7 noisy steps" in schedule(f"{line} --jitter 0.1 --samples 7").out


@pytest.mark.parametrize("forward", ["1 3", "1,3", "[1, 3]"])
def test_lists_and_a_matrix(schedule, forward):
    line = (
        f"simulate --schedule gpipe --ranks 2 --microbatches 1 --forward {forward} --backward 0 --comm [[0,10],[100,0]]"
    )
    assert json.loads(schedule(f"{line} --json").out)["starts"] == [[0, 114], [11, 14]]


def test_a_searched_order_keeps_to_the_memory_given(schedule):
    line = (
        "simulate --schedule zb-search --ranks 4 --microbatches 12 --forward 1 --backward_input 1 --backward_weight 1"
    )
    tight, roomy = (json.loads(schedule(f"{line} --memory {limit} --json").out) for limit in (4, 8))
    assert (max(tight["peak_memory"]), tight["bubble"]) == (4, 3)
    assert roomy["bubble"] == 3 and max(roomy["peak_memory"]) <= 8


def test_plan_writes_what_simulate_reads(schedule):
    line = f"plan {SHAPE} --devices 8 --global_batch 32 --ranks 2 4 --schedule 1f1b,interleaved-1f1b --save_all all"
    printed = schedule(f"{line} --pick 2 --output plan.json order.csv flags.txt plan.html").out
    chosen, flags = Plan.load("plan.json"), Path("flags.txt").read_text(encoding="utf-8")
    assert flags in printed and shlex.split(flags) == chosen.megatron_flags()
    assert Schedule.load("order.csv") == chosen.schedule == Plan.load(sorted(Path("all").iterdir())[1]).schedule
    assert json.loads(schedule("simulate --plan plan.json --json").out)["step_time"] == chosen.step_ms
    assert "must be a new folder" in schedule(line, status=1).err


def test_simulate_costs_a_layout_or_an_order_and_says_if_it_does_not_fit(schedule):
    line = f"simulate {SHAPE} --micro_batch_size 16 --output"
    named = schedule(f"{line} order.csv --schedule zb-v --ranks 2 --global_batch 64").out
    own = schedule(f"{line} a.json --schedule order.csv").out
    assert "This does not fit" in named and named.split("step time")[1] == own.split("step time")[1]


def test_mindspeeds_profile_plans_any_number_of_chunks(schedule):
    printed = schedule(f"plan {MINDSPEED} --devices 8 --global_batch 32 --ranks 4").out
    assert "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 4 --micro-batch-size 2" in printed
    assert "give input_share" in printed and "zb-v" not in printed
    assert "zb-v" in schedule(f"plan {MINDSPEED} --devices 8 --global_batch 32 --input_share 0.5").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("simulat", "Did you mean 'simulate'"),
        (f"{TIMES} --forward nan", "forward is nan"),
        (f"{TIMES} --backward 1 -2", "backward[1] is -2"),
        (f"{TIMES} --forward fast", "forward is 'fast'"),
        (f"{TIMES} --microbatches 0", "microbatches is 0"),
        (f"{TIMES} --ranks 4096 --microbatches 1000000", "the limit is 5,000,000"),
        (f"{TIMES} --schedule 1F1B", "--schedule is '1F1B'"),
        (f"{TIMES} --schedule zb-h1", "backward_input and backward_weight must be given"),
        (f"{TIMES} --microbatch 3", "Did you mean '--microbatches'"),
        (f"{TIMES} --samples 5", "--samples needs --jitter"),
        (f"{TIMES} --global_batch 5", "--global_batch does not apply"),
        (f"{TIMES} --output a.png", "a.png must name a file that ends with"),
        (
            f"{TIMES} --schedule interleaved-1f1b --ranks 4 --chunks_per_rank 3 --microbatches 5 --groups fixed",
            "deadlocks",
        ),
        (f"simulate {SHAPE} --schedule 1f1b --ranks 16 --global_batch 8", "only 14 layers"),
        (f"simulate {SHAPE} --schedule 1f1b --ranks 2 --global_batch 9 --data_parallel 2", "global_batch is 9"),
        (
            f"simulate {SHAPE} --schedule 1f1b --ranks 2 --global_batch 8 --tensor_parallel 3",
            "does not divide the heads",
        ),
        (f"plan {SHAPE} --devices 8 --global_batch 8 --ranks 3", "devices is 8, which is not"),
        (f"plan {SHAPE} --devices 2 --global_batch 16000000", "too many to search"),
        (f"plan {SHAPE} --devices 17 --global_batch 8", "No layout is possible"),
        (f"plan {SHAPE} --devices 1000000000 --global_batch 8", "devices is 1000000000"),
        (f"plan {SHAPE} --devices 2 --global_batch 8 --memory_gib 1", "No layout was found that fits in 1.0 GiB"),
        (f"plan {SHAPE} --devices 2 --global_batch 8 --schedule zb-v --output a.txt", "does not run zb-v"),
        (f"plan {SHAPE} --devices 2 --global_batch 8 --hardware a100", "The device 'a100'"),
        (f"plan {MINDSPEED} --devices 2 --global_batch 8 --output PP1_TP2_MBS2_MODULE.json", "is an input"),
        ("plan --devices 2 --global_batch 8", "where the costs come from"),
        ("plan --profile PP1_TP2_MBS2_MODULE.json --devices 2 --global_batch 8", "is not a schedule-profile"),
        ("profile --output a.json", "Name the model"),
        ("profile --function model.py:build --output a.json", "model.py, which does not exist"),
        ("profile --transformers gpt2 --output a.json", "needs --sequence_length"),
        ("verify absent.json", "absent.json does not exist"),
    ],
)
def test_a_mistake_is_named(schedule, line, message):
    assert message in schedule(line, status=1).err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": None}, "'loss' is missing"),
        ({"0": {}}, "'0.time' is missing"),
        ({"forward_step_time": 0}, "'forward_step_time' is 0"),
        ({"embedding": {"time": -1}}, "'embedding.time' is -1"),
    ],
)
def test_a_faulty_mindspeed_profile_is_named(schedule, changes, message):
    write(Path("PP1_TP2_MBS2_MODULE.json"), json.dumps(MODULES | changes))
    assert f"MODULE.json: {message}" in schedule(f"plan {MINDSPEED} --devices 2 --global_batch 8", status=1).err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
@pytest.mark.parametrize("line", [TIMES, f"plan {SHAPE} --devices 2 --global_batch 2"])
def test_files_are_written_though_the_reader_has_left(line):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, REPOSITORY / "cli.py", "schedule", *line.split(), "--output", "timeline.html"]
    with os.fdopen(writer, "wb") as pipe:
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (0, "") and "<svg" in Path("timeline.html").read_text(encoding="utf-8")


def test_simulate_and_plan_need_numpy_alone():
    lines = [f"schedule {TIMES} --json".split(), f"schedule plan {SHAPE} --devices 2 --global_batch 2".split()]
    script = f"import sys; known = set(sys.modules); import cli; assert not any(map(cli.main, {lines}))\n"
    script += "print(*{name.partition('.')[0] for name in set(sys.modules) - known} - sys.stdlib_module_names)"
    printed = subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    imported = {name for name in printed.stdout.splitlines()[-1].split() if "cython" not in name}
    assert imported == {"cli", "lit_tasks", "numpy", "schedule_model"}
