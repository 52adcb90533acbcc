"""A codec's blueprint: the JSON values from which its networks are built."""

import dataclasses
import json
import math
from typing import Any

from lit_tasks.codec.networks.architecture import Architecture
from lit_tasks.codec.networks.base import CodecNetwork
from lit_tasks.codec.networks.discriminators import DiscriminatorConfig
from lit_tasks.codec.networks.published import KINDS, PublishedNetwork
from lit_tasks.codec.networks.seanet import SEANet
from lit_tasks.errors import UserError

Blueprint = dict[str, Any]
_ARCHITECTURE = [field.name for field in dataclasses.fields(Architecture)]
SHAPE_OPTIONS = [name for name in _ARCHITECTURE if name != "fixed_codebooks"]
DISCRIMINATOR_OPTIONS = [field.name for field in dataclasses.fields(DiscriminatorConfig)]
# What a run may change about the weights that it starts from.
FREE_OPTIONS = ["bandwidths", *DISCRIMINATOR_OPTIONS]


def generator_of(blueprint: Blueprint) -> CodecNetwork:
    if "published" not in blueprint:
        return SEANet(_architecture(blueprint))
    settings = blueprint["published"]
    if settings.get("model_type") not in KINDS:
        raise UserError(f"This lit-tasks knows no codec of the type {settings.get('model_type')!r}. Upgrade it.")
    return KINDS[settings["model_type"]](settings, blueprint["bandwidths"])


def discriminators_of(blueprint: Blueprint) -> DiscriminatorConfig:
    return DiscriminatorConfig(**{name: blueprint[name] for name in DISCRIMINATOR_OPTIONS if name in blueprint})


def blueprint_of(generator: CodecNetwork, discriminators: DiscriminatorConfig) -> Blueprint:
    shape: Any = generator.shape
    published = {"published": generator.settings} if isinstance(generator, PublishedNetwork) else {}
    return json.loads(json.dumps(dataclasses.asdict(shape) | published | dataclasses.asdict(discriminators)))


def upgraded(blueprint: Blueprint) -> Blueprint:
    """The first release rounded the frame rate up, and its bandwidths must keep their numbers of codebooks."""
    if "fixed_codebooks" in blueprint:
        return blueprint
    shape = _architecture(blueprint)
    rounded_up = shape.bits * math.ceil(shape.sample_rate / shape.hop) / 1000
    levels = sorted({max(1, math.floor(bandwidth / rounded_up + 1e-6)) for bandwidth in shape.bandwidths})
    same = {} if levels == shape.levels else {"bandwidths": [shape.kbps(count) for count in levels]}
    return blueprint | same | {"fixed_codebooks": None}


def with_options(found: Blueprint, asked: dict[str, Any], keeps_tokens: bool, source: str) -> Blueprint:
    """Return the blueprint of a run that starts from other weights."""
    for option, value in asked.items():
        if option not in FREE_OPTIONS and value != found.get(option):
            theirs = f"{found[option]} in" if option in found else "does not apply to"
            raise UserError(
                f"--model.{option} is {value} here and {theirs} {source}. Leave it unset, or set it to null."
            )
    changed = {name: value for name, value in asked.items() if name in FREE_OPTIONS}
    if "bandwidths" in changed:
        changed["bandwidths"] = sorted(set(map(float, changed["bandwidths"])))
        if "published" not in found and changed["bandwidths"] != found["bandwidths"]:
            changed["fixed_codebooks"] = _architecture(found).codebooks if keeps_tokens else None
    return found | changed


def _architecture(blueprint: Blueprint) -> Architecture:
    return Architecture(**{name: blueprint[name] for name in _ARCHITECTURE if name in blueprint})
