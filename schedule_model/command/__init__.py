"""`lightning schedule`. Each verb imports what it needs, so that only `profile` and `verify` wait for torch."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from schedule_model.errors import UserError, suggestion

_USAGE = """\
usage: lightning schedule VERB [options]

  simulate  time one step:    lightning schedule simulate --schedule 1f1b --ranks 4 --microbatches 8 \\
                                  --forward 1 --backward 2 --output timeline.html
  profile   measure a model:  lightning schedule profile --config classify --output profile.json
  plan      find the fastest layout that fits:
                              lightning schedule plan --profile profile.json --devices 2 --global_batch 64 \\
                                  --output plan.json
            or with no GPU:   lightning schedule plan --shape config.json --hardware h100-80gb --devices 64 \\
                                  --global_batch 512
  calibrate fit a device to steps that you measured:
                              lightning schedule calibrate runs.json --hardware h100-80gb --output ours.json
  verify    run it for real:  lightning schedule verify plan.json

`lightning schedule VERB --help` lists a verb's options.
"""
_MODULES = {
    "simulate": "simulating",
    "profile": "profiling",
    "plan": "planning",
    "calibrate": "calibrating",
    "verify": "verifying",
}


class Recipes(NamedTuple):
    """How to reach the collection's networks, which this package may not import.

    Attributes:
        settings: Turns `--config` and `--model.NAME` arguments into JSON values.
        build: Takes those, whether the user gave them just now, a sequence length or None, and a micro-batch size.
    """

    settings: Callable[[list[str]], dict[str, Any]]
    build: Callable[[dict[str, Any], bool, int | None, int], Any]


def main(arguments: Sequence[str], recipes: Recipes) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_USAGE, end="")
        return
    verb, *options = arguments
    if verb not in _MODULES:
        raise UserError(f"'{verb}' is not a verb.{suggestion(verb, _MODULES)} They are: {', '.join(_MODULES)}.")
    import_module(f"{__name__}.{_MODULES[verb]}").run(options, recipes)
