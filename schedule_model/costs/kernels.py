"""One microbatch through each kind of layer, on one device.

Every kernel takes its arithmetic at the device's matrix rate plus its traffic at the memory rate. Traffic is counted
in bytes for each element: 2 for each tensor read or written, and 1 for a dropout mask.
"""

from dataclasses import dataclass
from operator import add
from typing import TYPE_CHECKING, NamedTuple

from schedule_model.costs import traffic
from schedule_model.costs.devices import Device
from schedule_model.costs.transformer import Kind, Transformer

if TYPE_CHECKING:
    from schedule_model.planning.layout import Layout


class Setting(NamedTuple):
    """The part of a layout that a layer's kernels depend on."""

    micro_batch_size: int
    tensor_parallel: int
    context_parallel: int
    expert_parallel: int
    sequence_parallel: bool
    precision: str
    overlap: bool
    recompute: str

    @classmethod
    def of(cls, layout: "Layout") -> "Setting":
        return cls(*[getattr(layout, name) for name in cls._fields])


@dataclass
class Work:
    """Milliseconds, bytes and parameters, which add up over the parts of a layer.

    Attributes:
        inputs, weights: The two halves of the backward.
        again: The recomputation.
        all_to_all: What of `forward`, and equally of `inputs`, is the experts' traffic.
        held: From the forward until the backward, if nothing is recomputed.
        spared: What of that the recomputation frees.
        kept: Between the two halves of the backward.
        parameters, routed: The weights that every replica has, and those of the routed experts.
    """

    forward: float = 0.0
    inputs: float = 0.0
    weights: float = 0.0
    again: float = 0.0
    all_to_all: float = 0.0
    held: float = 0.0
    spared: float = 0.0
    kept: float = 0.0
    workspace: float = 0.0
    parameters: float = 0.0
    routed: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(add, vars(self).values(), vars(other).values()))


def kernel_ms(device: Device, flops: float = 0.0, moved: float = 0.0) -> float:
    arithmetic = flops / (device.tflops * device.matmul_efficiency * 1e9)
    return arithmetic + moved / (device.memory_bandwidth * device.memory_efficiency * 1e6)


class Kernels:
    def __init__(self, shape: Transformer, device: Device, setting: Setting) -> None:
        self.shape, self.device, self.setting = shape, device, setting
        self.tensor = setting.tensor_parallel
        self.tokens = setting.micro_batch_size * shape.sequence_length / setting.context_parallel
        self.stream = self.tokens * shape.hidden_size
        # What lies between the sharded products is whole on every tensor rank, unless the sequence is sharded too.
        self.own_tokens = self.tokens / (self.tensor if setting.sequence_parallel else 1)
        self.outside = self.own_tokens * shape.hidden_size
        self.exchange = traffic.all_reduce_ms(device, 2 * self.stream, self.tensor)
        # The elements of the queries and outputs, and of the keys and values, of which a rank needs a whole head.
        each = self.tokens * (shape.head_size + shape.value_size)
        self.queries, self.keys = each * shape.heads / self.tensor, each * max(shape.kv_heads / self.tensor, 1)
        self.fp8, self.selective = setting.precision == "fp8", setting.recompute == "selective"
        # A product keeps its input for the weight's gradient, in the precision in which it multiplies.
        self.saved = 1 if self.fp8 else 2

    def layer(self, kind: Kind) -> Work:
        shape = self.shape
        work = self._attention(kind) + (self._experts() if kind.routed else self._feed_forward(shape.ffn_size))
        # Twice a norm and a residual sum with dropout.
        work += self._pass(2 * (10 + shape.dropout) * self.outside, 2 * (16 + 5 * shape.dropout) * self.outside)
        work.held += (4 + 2 * self.saved + 2 * shape.dropout) * self.outside
        work.kept += 8 * self.outside
        # The host starts kernels ahead of the device, so its pace shows only as the two times draw near.
        pace = (1 + (self.device.launch_ms / (work.forward + work.inputs + work.weights)) ** 3) ** (1 / 3)
        work.forward, work.inputs, work.weights = work.forward * pace, work.inputs * pace, work.weights * pace
        work.kept *= self.saved / 2
        if self.setting.recompute == "full":
            work.again, work.spared = work.forward, work.held - 2 * self.outside
        elif self.selective and shape.attention == "flash":
            norms = kind.routed + (shape.kv_rank > 0)  # the others are fused with the product after them
            work += Work(again=self._ms(4 * norms * self.outside), spared=norms * self.saved * self.outside)
        work.workspace = work.spared
        return work

    def embedding(self) -> Work:
        parameters = self.shape.vocab_size * self.shape.hidden_size / self.tensor
        return Work(
            forward=self._ms(10 * self.stream) + self.exchange,
            weights=self._ms(10 * self.stream + 2 * parameters),
            held=self.outside * self.shape.dropout,
            kept=2 * self.outside,
            parameters=parameters,
        )

    def head(self) -> Work:
        """With the multi-token layers, and without the vocabulary's weights, which may be the embedding's."""
        shape = self.shape
        words = shape.vocab_size / self.tensor
        logits = self.tokens * words
        # An unfused loss makes the logits 32-bit, and passes over them for their maximum, exponent, sum and quotient.
        forward, backward, size = (6, 4, 2) if shape.attention == "flash" else (38, 14, 4)
        once = self._product(self.tokens, shape.hidden_size, words, fp8=False)
        once += self._pass(4 * self.outside + forward * logits, 10 * self.outside + backward * logits)
        once += Work(inputs=self.exchange, held=4 * self.outside + size * logits, kept=2 * self.outside + 2 * logits)
        once.parameters = 0.0
        work = once + Work(workspace=(size - 2) * logits)
        for _ in range(shape.multi_token_layers):
            joining = self._product(self.tokens, 2 * shape.hidden_size, shape.hidden_size / self.tensor, self.fp8)
            work += once + joining + self.layer(shape.kinds[-1]) + Work(held=8 * self.outside)
        return work

    def _ms(self, moved: float) -> float:
        return kernel_ms(self.device, moved=moved)

    def _pass(self, forward: float, backward: float) -> Work:
        return Work(self._ms(forward), self._ms(backward))

    def _product(self, tokens: float, rows: float, columns: float, fp8: bool, matrices: float = 1) -> Work:
        """Tokens times a weight matrix, or shared among several. Each of the two gradients takes as long."""
        device, weights, size = self.device, matrices * rows * columns, 1 if fp8 else 2
        flops = 2 * tokens * rows * columns * (device.tflops / device.fp8_tflops if fp8 else 1)
        time = kernel_ms(device, flops, size * (tokens * rows + weights) + 2 * tokens * columns)
        return Work(time, time, time, parameters=weights)

    def _exchanged(self, products: Work) -> Work:
        """Add the tensor ranks' exchange around some products."""
        time = self.exchange
        if self.setting.overlap and self.setting.sequence_parallel:
            time = traffic.exposed_ms(self.device, time, products.forward)
        return products + Work(time, time)

    def _attention(self, kind: Kind) -> Work:
        shape, tensor, tokens = self.shape, self.tensor, self.tokens
        *inward, (out, hidden) = shape.attention_matrices
        into = sum((self._product(tokens, rows, width / tensor, self.fp8) for rows, width in inward), Work())
        work = self._exchanged(into + self._product(tokens, out / tensor, hidden, self.fp8))
        for rows, width in shape.latent_matrices:
            work += self._product(self.own_tokens, rows, width, self.fp8) + Work(held=4 * self.own_tokens * width)
        queries, keys = self.queries, self.keys
        work += self._unfused() if shape.attention == "unfused" else self._flash(kind)
        work += self.context_exchange(kind)[1]
        work += Work(held=2 * (queries + keys) + self.fp8 * tokens * out / tensor, kept=2 * (queries + keys))
        if shape.attention == "flash":
            # The queries, keys and values are laid out by head, and rotated by their position.
            arranged = queries + keys - tokens * out / tensor
            work += (arranging := self._pass(4 * arranged, 4 * arranged))
            if shape.kv_rank and self.selective:
                work += Work(again=into.forward + arranging.forward, spared=2 * arranged)
        return work

    def _unfused(self) -> Work:
        """The scores and their use, each written to memory."""
        shape, queries = self.shape, self.queries
        scores = self.tokens * shape.sequence_length * shape.heads / self.tensor
        flops, dropout = 2 * queries * shape.sequence_length, 5 * shape.dropout
        forward = kernel_ms(self.device, flops, 4 * queries + scores * (8 + dropout))
        backward = kernel_ms(self.device, 2 * flops, 8 * queries + scores * (14 + dropout))
        held = scores * (5 if shape.dropout else 2)
        return Work(forward, backward, again=forward * self.selective, held=held, spared=held * self.selective)

    def _flash(self, kind: Kind) -> Work:
        """It skips what is masked, and its backward redoes the scores."""
        device, flops = self.device, 2 * self.queries * self.shape.keys(kind)
        forward = flops / (device.tflops * device.attention_efficiency * 1e9) + self._ms(4 * self.queries)
        return Work(forward, 2.5 * forward)

    def context_exchange(self, kind: Kind) -> tuple[str, Work]:
        """Return how the context ranks share their keys, by Megatron's name for it, and what that adds."""
        device, tensor, context = self.device, self.tensor, self.setting.context_parallel
        if context == 1:
            return "", Work()
        if self.shape.kv_heads % (tensor * context):
            time = device.latency_ms + traffic.gather_ms(device, 2 * self.keys * context, context, tensor)
            ways = {"all_gather": Work(time, 2 * time)}
        else:
            time = traffic.all_to_all_ms(device, 2 * (self.queries + self.keys), context, tensor)
            ways = {"a2a": Work(time, time, held=self.queries)}  # the output is held in both arrangements
        # The ring runs beside attention's core, and has no windows.
        if self.setting.overlap and not kind.windowed:
            time, core = traffic.passing_ms(device, 2 * self.keys, context, tensor), self._flash(kind)
            ways["p2p"] = Work(
                traffic.exposed_ms(device, time, core.forward), traffic.exposed_ms(device, 2 * time, core.inputs)
            )
        return min(ways.items(), key=lambda way: way[1].forward + way[1].inputs)

    def _two_products(self, tokens: float, width: float, matrices: float = 1) -> Work:
        hidden, expanded = self.shape.hidden_size, width * (2 if self.shape.gated else 1)
        work = self._product(tokens, hidden, expanded, self.fp8, matrices)
        work += self._product(tokens, width, hidden, self.fp8, matrices)
        work += self._pass(2 * (expanded + width) * tokens, 2 * (2 * expanded + width) * tokens)
        return work + Work(held=(2 * expanded + self.saved * width) * tokens, kept=2 * (expanded + width) * tokens)

    def _feed_forward(self, width: int) -> Work:
        return self._exchanged(self._two_products(self.tokens, width / self.tensor))

    def _experts(self) -> Work:
        """Every expert is taken to get as many rows as the next."""
        shape, device, group = self.shape, self.device, self.setting.expert_parallel
        tokens = self.tokens / self.tensor
        rows = tokens * shape.experts_per_token
        work, elements = self._two_products(rows, shape.expert_size, shape.experts / group), rows * shape.hidden_size
        work.routed, work.parameters = work.parameters, 0.0
        work += self._product(tokens, shape.hidden_size, shape.experts, fp8=False)
        # Rows are sorted by expert and back, which moves each four times.
        work += self._pass(16 * elements, 16 * elements) + Work(held=self.saved * elements, kept=4 * elements)
        sending = 2 * traffic.all_to_all_ms(
            device, 2 * tokens * shape.hidden_size, group, copies=shape.experts_per_token
        )
        routing = device.routing_ms * (shape.experts / 128) ** 0.5
        work += Work(sending + routing, sending + routing, all_to_all=sending)
        if self.selective and shape.attention == "flash":
            inner = rows * shape.expert_size
            work += Work(again=self._ms((4 + 2 * shape.gated) * inner), spared=self.saved * inner)
        if shape.shared_expert_size:
            return work + self._feed_forward(shape.shared_expert_size)
        return work if self.setting.sequence_parallel else work + Work(self.exchange, self.exchange)
