"""The shape of a dense transformer, and Hugging Face's `config.json`."""

from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from schedule_model.atomic import PathLike
from schedule_model.checks import MOST_LAYERS, Fields, choice, count
from schedule_model.errors import UserError, listed

MOST_WIDTH = 2**20
MOST_TOKENS = 2**24
ATTENTIONS = ("unfused", "flash")

_SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "hidden_size": ("hidden_size", "n_embd", "n_embed", "d_model", "dim"),
    "heads": ("num_attention_heads", "n_head", "num_heads", "n_heads"),
    "vocab_size": ("vocab_size",),
    "sequence_length": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "ffn_size": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_size": ("head_dim",),
}
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_DROPOUTS = ("resid_pdrop", "hidden_dropout_prob", "hidden_dropout", "dropout", "resid_dropout")
# transformers leaves the key out of the file when it has its default, and these families' default is to tie.
_TIED = ("gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "falcon", "bert", "roberta", "gemma", "cohere", "starcoder2")


def layer_names(layers: int) -> list[str]:
    return ["embedding", *(f"layer {number}" for number in range(layers)), "head"]


@dataclass(frozen=True)
class Transformer:
    """A stack of attention and feed-forward layers. The defaults are those of Megatron's GPT.

    Attributes:
        ffn_size: By default four times `hidden_size`.
        kv_heads: By default `heads`.
        head_size: By default `hidden_size / heads`.
        gated: Whether the feed-forward has a third matrix, as SwiGLU does.
        attention: "unfused" attention writes its scores to memory, and "flash" does not.
    """

    layers: int
    hidden_size: int
    heads: int
    sequence_length: int
    vocab_size: int = 51_200
    ffn_size: int = 0
    kv_heads: int = 0
    head_size: int = 0
    gated: bool = False
    dropout: bool = True
    tied_embeddings: bool = True
    attention: str = "unfused"

    def __post_init__(self) -> None:
        count("layers", self.layers, MOST_LAYERS - 2)
        count("hidden_size", self.hidden_size, MOST_WIDTH)
        count("heads", self.heads, MOST_WIDTH)
        count("sequence_length", self.sequence_length, MOST_TOKENS)
        count("vocab_size", self.vocab_size, MOST_TOKENS)
        choice("attention", self.attention, ATTENTIONS)
        if not self.head_size and self.hidden_size % self.heads:
            raise UserError(f"heads is {self.heads}, which does not divide the hidden_size of {self.hidden_size}.")
        derived = {
            "ffn_size": 4 * self.hidden_size,
            "kv_heads": self.heads,
            "head_size": self.hidden_size // self.heads,
        }
        for name, default in derived.items():
            object.__setattr__(self, name, count(name, getattr(self, name), 4 * MOST_WIDTH, least=0) or default)
        if self.heads % self.kv_heads:
            raise UserError(f"kv_heads is {self.kv_heads}, which does not divide the {self.heads} heads.")

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The input and output widths of a layer's four products: into and out of attention and the feed-forward."""
        hidden, queries = self.hidden_size, self.heads * self.head_size
        return [
            (hidden, queries + 2 * self.kv_heads * self.head_size),
            (queries, hidden),
            (hidden, self.ffn_size * (2 if self.gated else 1)),
            (self.ffn_size, hidden),
        ]

    @property
    def parameters(self) -> int:
        """Those of the matrices. Norms, biases and position tables add well under a percent to a large model."""
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return self.layers * sum(rows * columns for rows, columns in self.matrices) + embeddings

    @classmethod
    def from_config(cls, path: PathLike, **changes: Any) -> "Transformer":
        """Read a Hugging Face `config.json`, or its folder. `changes` replace fields, such as `sequence_length`."""
        stored = Fields.read(Path(path) / "config.json" if Path(path).is_dir() else path, "model config")
        if "text_config" in stored:
            stored = stored.object("text_config")
        _refuse_other_families(stored)
        values: dict[str, Any] = {}
        for name, keys in _SPELLINGS.items():
            if key := next((key for key in keys if key in stored), None):
                values[name] = stored.count(key, MOST_TOKENS)
            elif name not in changes and name not in ("ffn_size", "kv_heads", "head_size"):
                raise UserError(f"{stored.label(keys[0])} is missing. Add it, or give {name}.")
        family = str(stored.values.get("model_type", ""))
        if stored.values.get("multi_query") and not stored.values.get("new_decoder_architecture"):
            values["kv_heads"] = 1
        activation = str(stored.values.get("hidden_act") or stored.values.get("hidden_activation"))
        values["gated"] = activation in ("silu", "swish", "swiglu", "geglu") or family.startswith("gemma")
        values["dropout"] = any(stored.amount(key) > 0 for key in _DROPOUTS if key in stored)
        tied = family in _TIED or family.startswith("gemma")
        values["tied_embeddings"] = stored.flag("tie_word_embeddings") if "tie_word_embeddings" in stored else tied
        return cls._checked(values | {"attention": "flash"} | changes, stored.source)

    @classmethod
    def from_fields(cls, stored: Fields) -> "Transformer":
        stored.refuse_unknown([part.name for part in fields(cls)])
        wanted = [part for part in fields(cls) if part.name in stored or part.default is MISSING]
        values = {part.name: (stored.flag if part.type is bool else stored.__getitem__)(part.name) for part in wanted}
        return cls._checked(values, stored.source)

    @classmethod
    def _checked(cls, values: dict[str, Any], source: str) -> "Transformer":
        try:
            return cls(**values)
        except UserError as error:
            raise UserError(f"{source}: {error}") from None


def _refuse_other_families(stored: Fields) -> None:
    marks = [key for key in _EXPERTS if stored.values.get(key) not in (None, 0, 1)]
    marks += [
        key for key in ("is_encoder_decoder", "kv_lora_rank", "state_size", "mamba_d_state") if stored.values.get(key)
    ]
    marks += [key for key in stored.values if key.startswith("linear_") and key.endswith("_heads")]
    if marks:
        raise UserError(
            f"{stored.source} has {listed(marks, 3)}, and only a stack of dense attention layers can be costed from "
            "its shape. Measure this model with `lightning schedule profile` instead."
        )
