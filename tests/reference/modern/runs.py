"""The published runs of `modern.json`, as the planner's shapes and layouts."""

import json
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from schedule_model import Device, Layout, Plan, ShapeCosts, Transformer, estimate

FOLDER = Path(__file__).parent
# By source. The others are taken to have kept Megatron's 32-bit gradients.
GRADIENTS = {"dgxc": "bf16", "bridge": "bf16", "aleph": "bf16", "foundry": "bf16", "llama3": "sharded"}


def read(name: str) -> Any:
    return json.loads((FOLDER / name).read_text(encoding="utf-8"))


@cache
def shape_of(model: str, **changes: int) -> Transformer:
    return Transformer.from_config(FOLDER / "shapes" / f"{model}.json", **changes)


class Run(NamedTuple):
    row: dict[str, Any]

    @property
    def family(self) -> str:
        """Llama 3's three sizes are one family, and so are DeepSeek's two versions."""
        return self.row["model"].partition("-")[0]

    def plan(self, **changes: Any) -> Plan:
        row = self.row
        layers = {"layers": row["changes"]["num_hidden_layers"]} if row["changes"] else {}
        shape = shape_of(row["model"], sequence_length=row["sequence_length"], **layers)
        values = {part.name: row[part.name] for part in fields(Layout) if part.name in row}
        values["gradients"] = GRADIENTS.get(row["source"].partition("-")[0], "fp32")
        return estimate(ShapeCosts(shape, Device.load(row["hardware"])), Layout(**values | changes))


RUNS = [Run(row) for row in read("modern.json")["rows"]]
TIMED = [run for run in RUNS if run.row["step_s"]]
