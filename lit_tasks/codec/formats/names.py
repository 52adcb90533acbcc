"""What AcademiCodec and transformers call our tensors."""

import re

from lit_tasks.codec.networks.layers import Conv, Up
from lit_tasks.codec.networks.seanet import SEANet

TRANSFORMERS_LEAVES = {
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


def own_name(theirs: str) -> str:
    """Rename a generator's or a discriminator family's tensor from either program."""
    for leaf, parametrized in TRANSFORMERS_LEAVES.items():
        theirs = theirs.replace(parametrized, leaf)
    theirs = re.sub(r"^(encoder|decoder)\.(model|layers)\.", r"\1.", theirs.removeprefix("discriminators."))
    return re.sub(r"\.(conv|convtr|vq|_?codebook)(?=\.)", "", theirs)


def academicodec_names(generator: SEANet) -> dict[str, str]:
    names = {}
    for key in generator.state_dict():
        owner, _, leaf = key.rpartition(".")
        wrapping = {Conv: ".conv.conv", Up: ".convtr.convtr"}.get(type(generator.get_submodule(owner)), "")
        if owner.startswith("quantizer."):
            names[key] = f"{owner.replace('.', '.vq.', 1)}._codebook.{leaf}"
        else:
            names[key] = f"{owner.replace('.', '.model.', 1)}{wrapping}.{leaf}"
    return names


def academicodec_discriminator_name(key: str) -> str:
    owner, _, leaf = key.rpartition(".")
    return f"discriminators.{owner}.conv.{leaf}"


def transformers_names(generator: SEANet) -> dict[str, str]:
    def renamed(name: str) -> str:
        name = re.sub(r"\.(conv\.conv|convtr\.convtr)\.", ".conv.", name)
        owner, _, leaf = (
            name.replace(".model.", ".layers.").replace(".vq.", ".").replace("._code", ".code").rpartition(".")
        )
        return f"{owner}.{TRANSFORMERS_LEAVES.get(leaf, leaf)}"

    return {key: renamed(name) for key, name in academicodec_names(generator).items()}


# The settings of transformers' EncodecConfig that our networks cannot vary.
TRANSFORMERS_FIXED = {
    "audio_channels": 1,
    "normalize": False,
    "chunk_length_s": None,
    "norm_type": "weight_norm",
    "num_residual_layers": 1,
    "kernel_size": 7,
    "last_kernel_size": 7,
    "residual_kernel_size": 3,
    "compress": 2,
    "trim_right_ratio": 1.0,
    "use_conv_shortcut": True,
}
TRANSFORMERS_PADDING = {"reflect": "reflect", "zeros": "constant"}
