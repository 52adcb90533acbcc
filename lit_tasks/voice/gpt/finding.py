"""Choose the first stage that speaks for a voice."""

from pathlib import Path

from lit_tasks.console import say
from lit_tasks.errors import UserError
from lit_tasks.files import PathLike
from lit_tasks.voice.gpt import files
from lit_tasks.voice.gpt.module import VoiceGPT
from lit_tasks.voice.gpt.network import TokenNetwork
from lit_tasks.voice.gpt.tokens import Tokenizer
from lit_tasks.voice.networks.synthesizer import Synthesizer
from lit_tasks.voice.pretrained import find_pretrained


def first_stage(given: VoiceGPT | PathLike | None, second: Synthesizer, base: str | None) -> TokenNetwork:
    """Return the given one, or the published one beside the voice's base, if its tokens can be the voice's."""
    if given is None:
        if (given := find_pretrained(files.BASE_FILE, base)) is None:
            raise UserError(
                f"Speaking needs a first stage, and there is no {files.BASE_FILE} beside the voice's base. Give that, "
                "or the checkpoint of a voice-gpt run, as --gpt."
            )
        say(f"Using the first stage {given}.")
    if isinstance(given, VoiceGPT):
        given.adapt_to({})
        network, codebook = given.model, given.codebook
    else:
        weights = files.read_weights(Path(given).expanduser())
        network, codebook = weights.network().to(second.codebook.embed.device), weights.codebook
    if network.end < second.size.codes or codebook not in (None, Tokenizer(second.state_dict()).digest):
        raise UserError(
            "The first stage learnt the tokens of another codebook than this voice's. Train one with the voice's "
            "checkpoint as --data.codebook."
        )
    if codebook is None and network.end != second.size.codes:
        say(
            f"Warning: the first stage has {network.end} tokens and the voice {second.size.codes}, so they may not fit."
        )
    return network
