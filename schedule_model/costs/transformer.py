"""The shape of a transformer, whose layers may differ."""

from dataclasses import KW_ONLY, MISSING, dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from schedule_model.atomic import PathLike
from schedule_model.checks import MOST_LAYERS, MOST_TOKENS, MOST_WIDTH, Fields, choice, count
from schedule_model.costs import configs, families
from schedule_model.errors import UserError

ATTENTIONS = ("unfused", "flash")
_OPTIONAL_WIDTHS = ("experts", "experts_per_token", "expert_size", "shared_expert_size", "q_rank", "kv_rank")

# A weight's input and output widths.
Matrix = tuple[int, int]


def layer_names(layers: int) -> list[str]:
    return ["embedding", *(f"layer {number}" for number in range(layers)), "head"]


def weights_of(matrices: list[Matrix]) -> int:
    return sum(rows * columns for rows, columns in matrices)


class Kind(NamedTuple):
    """What tells a model's layers apart: whether they have experts, and a window."""

    routed: bool
    windowed: bool


@dataclass(frozen=True)
class Transformer:
    """A stack of attention and feed-forward layers. The defaults are those of Megatron's GPT.

    Attributes:
        ffn_size: By default four times `hidden_size`.
        kv_heads: By default `heads`.
        head_size: Of a query and a key, by default `hidden_size / heads`.
        gated: Whether the feed-forward has a third matrix, as SwiGLU does.
        attention: "unfused" attention writes its scores to memory. "flash" does not, and comes with a fused loss.
        experts, experts_per_token, expert_size: The routed experts, of every layer but the `dense_layers`.
        shared_expert_size: The width of a feed-forward that every token passes besides.
        window: How far back a token looks, in every layer but the `full_attention_layers`.
        chunked: Whether the window is a fixed block of tokens, and does not slide.
        kv_rank, q_rank: The widths through which latent attention passes its keys and values, and its queries.
        rope_size: The part of a latent head that carries the position.
        value_size: By default `head_size`.
        multi_token_layers: Further layers, each of which predicts one more token through the head.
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
    _: KW_ONLY
    name: str = ""
    causal: bool = True
    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    shared_expert_size: int = 0
    dense_layers: tuple[int, ...] = ()
    window: int = 0
    chunked: bool = False
    full_attention_layers: tuple[int, ...] = ()
    kv_rank: int = 0
    q_rank: int = 0
    rope_size: int = 0
    value_size: int = 0
    multi_token_layers: int = 0

    def __post_init__(self) -> None:
        count("layers", self.layers, MOST_LAYERS - 2)
        count("hidden_size", self.hidden_size, MOST_WIDTH)
        count("heads", self.heads, MOST_WIDTH)
        count("sequence_length", self.sequence_length, MOST_TOKENS)
        count("vocab_size", self.vocab_size, MOST_TOKENS)
        count("window", self.window, MOST_TOKENS, least=0)
        count("multi_token_layers", self.multi_token_layers, 16, least=0)
        choice("attention", self.attention, ATTENTIONS)
        for name in _OPTIONAL_WIDTHS:
            count(name, getattr(self, name), MOST_WIDTH, least=0)
        if not self.head_size and self.hidden_size % self.heads:
            raise UserError(f"heads is {self.heads}, which does not divide the hidden_size of {self.hidden_size}.")
        derived = {
            "ffn_size": 4 * self.hidden_size,
            "kv_heads": self.heads,
            "head_size": self.hidden_size // self.heads,
            "value_size": self.head_size or self.hidden_size // self.heads,
        }
        for name, default in derived.items():
            object.__setattr__(self, name, count(name, getattr(self, name), 4 * MOST_WIDTH, least=0) or default)
        for name in ("dense_layers", "full_attention_layers"):
            if not isinstance(given := getattr(self, name), list | tuple | range):
                raise UserError(f"{name} must be a list of layer numbers.")
            numbers = {count(f"A number in {name}", number, self.layers - 1, least=0) for number in given}
            object.__setattr__(self, name, tuple(sorted(numbers)))
        if self.heads % self.kv_heads:
            raise UserError(f"kv_heads is {self.kv_heads}, which does not divide the {self.heads} heads.")
        count("rope_size", self.rope_size, self.head_size, least=0)
        if self.experts or self.experts_per_token or self.expert_size or self.shared_expert_size:
            count("experts_per_token", self.experts_per_token, count("experts", self.experts, MOST_WIDTH))
            count("expert_size", self.expert_size, MOST_WIDTH)
        if self.kv_rank and self.kv_heads != self.heads:
            raise UserError(f"kv_heads is {self.kv_heads}, but latent attention has keys for all {self.heads} heads.")

    @cached_property
    def kinds(self) -> list[Kind]:
        dense, full = set(self.dense_layers), set(self.full_attention_layers)
        return [
            Kind(self.experts > 0 and layer not in dense, self.window > 0 and layer not in full)
            for layer in range(self.layers)
        ]

    @property
    def latent_matrices(self) -> list[Matrix]:
        """The products down to the latent widths, which tensor parallelism does not divide."""
        widths = [self.q_rank, self.kv_rank + self.rope_size] if self.kv_rank else []
        return [(self.hidden_size, width) for width in widths if width]

    @property
    def attention_matrices(self) -> list[Matrix]:
        """The products into the heads, and last the one out of them."""
        hidden, queries, out = self.hidden_size, self.heads * self.head_size, self.heads * self.value_size
        if self.kv_rank:
            keys_and_values = queries - self.heads * self.rope_size + out
            return [(self.q_rank or hidden, queries), (self.kv_rank, keys_and_values), (out, hidden)]
        return [(hidden, queries + self.kv_heads * (self.head_size + self.value_size)), (out, hidden)]

    def feed_forward_matrices(self, width: int) -> list[Matrix]:
        return [(self.hidden_size, width * (2 if self.gated else 1)), (width, self.hidden_size)]

    def keys(self, kind: Kind) -> float:
        """Return how many keys the average query is scored against."""
        length = self.sequence_length
        reach = min(self.window, length) if kind.windowed else length
        if not self.causal:
            return reach
        return reach / 2 if self.chunked else reach - reach**2 / (2 * length)

    def _weights(self, kind: Kind, experts: int) -> int:
        attention = weights_of(self.latent_matrices + self.attention_matrices)
        width = experts * self.expert_size + self.shared_expert_size if kind.routed else self.ffn_size
        return attention + weights_of(self.feed_forward_matrices(width)) + kind.routed * self.hidden_size * self.experts

    @cached_property
    def parameters(self) -> int:
        """Those of the matrices, without multi-token layers. Norms, biases and position tables add under a percent."""
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return sum(self._weights(kind, self.experts) for kind in self.kinds) + embeddings

    @cached_property
    def flops_per_token(self) -> float:
        """Forward and backward, without masked scores or anything recomputed."""
        further, width = self.multi_token_layers, self.heads * (self.head_size + self.value_size)
        kinds = self.kinds + further * self.kinds[-1:]
        layers = sum(self._weights(kind, self.experts_per_token) + self.keys(kind) * width for kind in kinds)
        return 6 * (layers + self.hidden_size * ((1 + further) * self.vocab_size + further * 2 * self.hidden_size))

    @classmethod
    def from_config(cls, path: PathLike, **changes: Any) -> "Transformer":
        """Read a Hugging Face `config.json`, its folder or a hub name. `changes` replace fields, such as `layers`."""
        stored, name = configs.read(path)
        family = families.recognise(stored)
        values = configs.sizes(family.config, changes)
        if family.weights is not None:
            any_length = {"sequence_length": 1}
            as_built: dict[str, Any] = configs.sizes(family.config, any_length) | any_length
            # No key says whether a feed-forward is gated, so the count decides.
            counts = {
                gated: cls._checked(as_built | {"gated": gated}, stored.source).parameters
                for gated in (as_built["gated"], not as_built["gated"])
            }
            values["gated"] = family.matching(counts)
        return cls._checked(
            values | {"attention": "flash", "name": name, "causal": family.causal} | changes, stored.source
        )

    @classmethod
    def from_fields(cls, stored: Fields) -> "Transformer":
        stored.refuse_unknown([part.name for part in fields(cls)])
        wanted = [part for part in fields(cls) if part.name in stored or part.default is MISSING]
        readers: dict[Any, Any] = {bool: stored.flag, str: stored.text}
        values = {part.name: readers.get(part.type, stored.__getitem__)(part.name) for part in wanted}
        return cls._checked(values, stored.source)

    @classmethod
    def _checked(cls, values: dict[str, Any], source: str) -> "Transformer":
        try:
            return cls(**values)
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
