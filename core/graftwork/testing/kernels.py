"""The suite for `Kernels`: every op and block, against float64 on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import pytest
import torch
from torch import Tensor

from graftwork import layers
from graftwork.api import (
    AttentionSpec,
    Batch,
    Capability,
    KernelContext,
    Kernels,
    LayerKV,
    ModelConfig,
    ModelContext,
    PromptSpans,
)
from graftwork.api.kernels import Experts, Routing
from graftwork.testing import recurrent
from graftwork.testing.formulas import plain_experts, plain_gate, plain_route
from graftwork.testing.tensors import TensorContract, Tensors

TOKEN_COUNTS = (1, 2, 3, 4, 5, 33)
# Large enough that leaving it out shows, even in bfloat16.
EPS = 0.25
CONTEXT_LENGTH = 200
POOL_PAGES, PAGE_SIZE = 4, 16


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    bias: bool
    head_norms: bool
    activation: str
    num_experts: int
    routing: Routing
    """With sigmoid scores, the cases add a bias."""
    clamped_experts: bool = False


SHAPES = {
    "plain": LayerShape(
        hidden=192, inner=256, heads=9, kv_heads=3, head_dim=64, rotary_dim=64,
        bias=False, head_norms=False, activation="silu",
        num_experts=8, routing=Routing(top_k=2, renormalize=True),
    ),
    "odd": LayerShape(
        hidden=75, inner=131, heads=7, kv_heads=1, head_dim=80, rotary_dim=32,
        bias=True, head_norms=True, activation="gelu",
        num_experts=7, routing=Routing(top_k=3), clamped_experts=True,
    ),
    "narrow": LayerShape(
        hidden=48, inner=40, heads=3, kv_heads=3, head_dim=16, rotary_dim=16,
        bias=True, head_norms=False, activation="gelu_tanh",
        num_experts=40, routing=Routing(
            scoring="sigmoid", num_groups=5, group_best=2, top_groups=2, top_k=6,
            renormalize=True, scale=2.5,
        ),
    ),
    "wide": LayerShape(
        hidden=1096, inner=168, heads=2, kv_heads=1, head_dim=128, rotary_dim=128,
        bias=False, head_norms=True, activation="silu",
        num_experts=6, routing=Routing(num_groups=3, top_groups=2, top_k=3, scale=4.0),
    ),
}  # fmt: skip


@dataclass(frozen=True)
class Case:
    """An op or block with its weights. Inputs and results are host tensors with a row a token."""

    inputs: tuple[Tensor, ...]
    run: Callable[..., Tensor]
    expected: Tensor


class Bench:
    """Makes the cases for one provider and one shape of layer."""

    def __init__(self, kernels: Kernels, tensors: Tensors, shape: LayerShape) -> None:
        self.kernels, self.tensors, self.shape = kernels, tensors, shape
        self.context = ModelContext(
            config=ModelConfig(architecture="Bench", vocab_size=1, max_length=CONTEXT_LENGTH),
            context_length=CONTEXT_LENGTH,
            device=tensors.platform.device,
            dtype=tensors.dtype,
            kernels=kernels,
        )

    def linear(self) -> Case:
        layer = self._linear("out", self.shape.inner, self.shape.hidden)
        weights, x = self._load(), self._tokens(self.shape.inner)
        return Case((x,), self._op(layer), _linear(x, weights, "out"))

    def logits(self) -> Case:
        layer = layers.Linear(self.context, self.shape.hidden, {"head": 203})
        weights, x = self._load(), self._tokens(self.shape.hidden)

        def logits(x: Tensor) -> Tensor:
            out = self.tensors.send(torch.full((len(x), 203), math.nan, dtype=torch.float32))
            self.kernels.logits(x, layer.plain_weight, out)
            return out

        return Case((x,), self._op(logits, torch.float32), _linear(x, weights, "head"))

    def rms_norm(self) -> Case:
        return self._norm_case(self._tokens(self.shape.hidden))

    def rms_norm_of_heads(self) -> Case:
        return self._norm_case(self._tokens(self.shape.heads, self.shape.head_dim))

    def rms_norm_of_large_values(self) -> Case:
        """Their squares overflow float16."""
        return self._norm_case(self._tokens(self.shape.hidden) * 1024)

    def rotate(self) -> Case:
        rotary = self._rotary()
        x, positions = self._tokens(self.shape.heads, self.shape.head_dim), self._positions()

        def rotate(x: Tensor, positions: Tensor) -> Tensor:
            rotated = rotary(x, positions)
            assert rotated.is_contiguous()
            return rotated

        expected = _rotate(x, self.tensors.fetch(rotary.table)[positions])
        return Case((x, positions), self._op(rotate), expected)

    def gate(self) -> Case:
        x, activation = self._tokens(2 * self.shape.inner) * 2, self.shape.activation
        x[0, :2] = torch.tensor([-200, 200])  # A careless exponential overflows.
        return Case(
            (x,), self._op(lambda x: self.kernels.gate(x, activation)), plain_gate(x, activation)
        )

    def write_kv(self) -> Case:
        keys, values = (self._tokens(self.shape.kv_heads, self.shape.head_dim) for _ in range(2))

        def run(keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
            kv = self._empty_pool()
            sent = self._send_strided(keys), self._send_strided(values)
            self.kernels.write_kv(*sent, kv, self.tensors.send(slots))
            written = self._read_pool(kv, slots)
            assert torch.equal(written, torch.cat([keys, values], dim=1))
            return written

        return Case((keys, values, self._slots()), run, torch.cat([keys, values], dim=1))

    def attention_input(self) -> Case:
        block = self._attention_block()
        weights, hidden = self._load(), self._tokens(self.shape.hidden)
        positions = self._positions()

        def run(hidden: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
            kv = self._empty_pool()
            batch = Batch(
                token_ids=self.tensors.send(torch.zeros_like(positions)),
                positions=self.tensors.send(positions),
                slots=[self.tensors.send(slots)],
                kv=[kv],
                attend=_refuse_to_attend,
            )
            queries = self._op(lambda x: block.run(x, batch), strided=False)(hidden)
            return torch.cat([queries, self._read_pool(kv, slots)], dim=1)

        angles = self.tensors.fetch(block.rotary.table)[positions]
        expected = _attention_input(hidden, angles, weights, self.shape)
        return Case((hidden, positions, self._slots()), run, expected)

    def gated_projection(self) -> Case:
        shape = self.shape
        block = layers.GatedProjection(
            self.context,
            norm=layers.RMSNorm(self.context, "norm", shape.hidden, EPS),
            gate_up=self._linear("gate_up", shape.hidden, 2 * shape.inner),
            activation=shape.activation,
        )
        weights, hidden = self._load(), self._tokens(shape.hidden)
        projected = _linear(_norm(hidden, weights, "norm"), weights, "gate_up")
        expected = plain_gate(projected, shape.activation)
        return Case((hidden,), self._op(block.run, strided=False), expected)

    def residual_projection(self) -> Case:
        linear = self._linear("down", self.shape.inner, self.shape.hidden)
        block = layers.ResidualProjection(self.context, linear)
        weights = self._load()
        x, hidden = self._tokens(self.shape.inner), self._tokens(self.shape.hidden)
        run = self._op(lambda x, hidden: block.run(x, hidden.clone()), strided=False)
        return Case((x, hidden), run, hidden + _linear(x, weights, "down"))

    def route(self) -> Case:
        routing, on_device = self._routing()
        logits = torch.randn(
            max(TOKEN_COUNTS), self.shape.num_experts, generator=self.tensors.generator
        )

        def run(logits: Tensor) -> Tensor:
            padded = torch.cat([logits, torch.full_like(logits[:1], math.nan)])
            ids, weights = self.kernels.route(self._send_strided(padded), on_device)
            assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
            assert ids.shape == weights.shape == (len(padded), routing.top_k)
            assert ids.is_contiguous()
            assert weights.is_contiguous()
            ids, weights = self.tensors.fetch(ids), self.tensors.fetch(weights)
            assert ((ids >= 0) & (ids < logits.shape[1])).all(), "An id is out of range."
            return self._spread(ids[:-1], weights[:-1])

        return Case((logits,), run, plain_route(logits.double(), routing))

    def experts(self) -> Case:
        experts, load = self._experts()
        x, count = self._tokens(self.shape.hidden), self.shape.num_experts
        # Every token takes the last expert, and none takes the first.
        others = [self.tensors.shuffled(count - 2)[: self.shape.routing.top_k] + 1 for _ in x]
        ids = torch.stack(others).index_fill(1, torch.tensor(1), count - 1)
        weights = torch.rand(ids.shape, generator=self.tensors.generator)

        def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            chosen = self.tensors.send(ids), self.tensors.send(weights)
            return self._op(lambda x: self.kernels.experts(x, *chosen, experts))(x)

        return Case((x, ids, weights), run, plain_experts(x, self._spread(ids, weights), load()))

    def mixture_of_experts(self) -> Case:
        shape = self.shape
        (routing, on_device), (experts, load) = self._routing(), self._experts()
        block = layers.MixtureOfExperts(
            self.context,
            norm=layers.RMSNorm(self.context, "norm", shape.hidden, EPS),
            router=self._linear("router", shape.hidden, shape.num_experts),
            routing=on_device,
            experts=experts,
        )
        weights, hidden = self._load(), self.tensors.normal(1024, shape.hidden)
        x = _norm(hidden, weights, "norm")
        logits = _linear(x, weights, "router")
        shares = plain_route(logits, routing)
        # Rounding may settle a close call either way, so only clear choices are kept.
        nudged = (logits + self.tensors.normal(*logits.shape, std=0.03) for _ in range(16))
        same = torch.stack([(plain_route(n, routing) > 0) == (shares > 0) for n in nudged])
        kept = same.all(dim=2).all(dim=0).nonzero().flatten()[: max(TOKEN_COUNTS)]
        expected = hidden[kept] + plain_experts(x[kept], shares[kept], load())
        run = self._op(lambda hidden: block.run(hidden.clone()), strided=False)
        return Case((hidden[kept],), run, expected)

    def _routing(self) -> tuple[Routing, Routing]:
        """For the host, and for the device."""
        routing = self.shape.routing
        if routing.scoring == "softmax":
            return routing, routing
        # Negative, so that an expert of a dropped group would win if it were ranked as zero.
        bias = self.tensors.normal(self.shape.num_experts, std=0.2, mean=-1).float()
        return replace(routing, bias=bias), replace(routing, bias=self.tensors.send(bias))

    def _experts(self) -> tuple[Experts, Callable[[], Experts]]:
        """Unwritten experts, and a function that fills them and returns their copy on the host."""
        shape, normal = self.shape, self.tensors.normal
        count, hidden, inner = shape.num_experts, shape.hidden, shape.inner
        host = {
            "gate_up": normal(count, 2 * inner, hidden, std=hidden**-0.5),
            "down": normal(count, hidden, inner, std=inner**-0.5),
        }
        if shape.bias:
            host["gate_up_bias"] = normal(count, 2 * inner, std=0.4)
            host["down_bias"] = normal(count, hidden, std=0.4)
        sent = {name: self.tensors.send(torch.full_like(x, math.nan)) for name, x in host.items()}

        def stack(tensors: dict[str, Any]) -> Experts:
            activation = "clamped_silu" if shape.clamped_experts else shape.activation
            return Experts(**tensors, activation=activation, alpha=2.5, limit=1.0)

        def load() -> Experts:
            for name, target in sent.items():
                target.copy_(self.tensors.send(host[name]))
            return stack(host)

        return stack(sent), load

    def _spread(self, ids: Tensor, weights: Tensor) -> Tensor:
        """The weights as `[tokens, experts]`."""
        zeros = torch.zeros(len(ids), self.shape.num_experts, dtype=torch.float64)
        return zeros.scatter_add(1, ids.long(), weights.double())

    def _op(
        self, op: Callable[..., Tensor], dtype: torch.dtype | None = None, *, strided: bool = True
    ) -> Callable[..., Tensor]:
        """Make `op` take and return host tensors, and check what it promises besides its result."""

        def run(*inputs: Tensor) -> Tensor:
            sent = [self._send_strided(x) if strided else self.tensors.send(x) for x in inputs]
            result = op(*sent)
            assert result.dtype == (dtype or self.tensors.dtype)
            for before, after in zip(inputs, sent, strict=True):
                assert torch.equal(self.tensors.fetch(after), before), "An input was changed."
            return self.tensors.fetch(result)

        return run

    def _send_strided(self, x: Tensor) -> Tensor:
        """As a view with NaN between its rows."""
        if x.dim() == 1:
            return self.tensors.send(x)
        gaps = torch.nn.functional.pad(x, [16, 16, *[1, 1] * (x.dim() - 2)], value=math.nan)
        view = self.tensors.send(gaps)[..., 16:-16]
        return view[:, 1:-1] if x.dim() == 3 else view

    def _load(self) -> dict[str, Tensor]:
        """Write the weights in place, after any block has been claimed, as a loader does."""
        weights = {}
        for name, target in self.context.weights.items():
            std = target.shape[1] ** -0.5 if target.dim() == 2 else 0.4
            weights[name] = self.tensors.normal(*target.shape, std=std, mean=float("norm" in name))
            target.copy_(self.tensors.send(weights[name]))
        return weights

    def _norm_case(self, x: Tensor) -> Case:
        layer = layers.RMSNorm(self.context, "norm", x.shape[-1], EPS)
        return Case((x,), self._op(layer), _norm(x, self._load(), "norm"))

    def _attention_block(self) -> layers.AttentionInput:
        shape, context = self.shape, self.context
        query_norm, key_norm = (
            layers.RMSNorm(context, name, shape.head_dim, EPS) if shape.head_norms else None
            for name in ("query_norm", "key_norm")
        )
        spec = AttentionSpec(
            num_heads=shape.heads, num_kv_heads=shape.kv_heads, head_dim=shape.head_dim, scale=1.0
        )
        outputs = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        return layers.AttentionInput(
            context,
            spec,
            norm=layers.RMSNorm(context, "norm", shape.hidden, EPS),
            qkv=self._linear("qkv", shape.hidden, outputs),
            rotary=self._rotary(),
            query_norm=query_norm,
            key_norm=key_norm,
        )

    def _linear(self, name: str, inputs: int, outputs: int) -> layers.Linear:
        return layers.Linear(self.context, inputs, {name: outputs}, bias=self.shape.bias)

    def _rotary(self) -> layers.Rotary:
        return layers.Rotary(self.context, torch.logspace(0, -3, self.shape.rotary_dim // 2), 1.25)

    def _tokens(self, *shape: int) -> Tensor:
        return self.tensors.normal(max(TOKEN_COUNTS), *shape)

    def _positions(self) -> Tensor:
        return self.tensors.shuffled(CONTEXT_LENGTH)[: max(TOKEN_COUNTS)]

    def _slots(self) -> Tensor:
        return self.tensors.shuffled(POOL_PAGES * PAGE_SIZE)[: max(TOKEN_COUNTS)]

    def _empty_pool(self) -> LayerKV:
        size = (POOL_PAGES, PAGE_SIZE, self.shape.kv_heads, self.shape.head_dim)
        empty = torch.full(size, math.nan, dtype=torch.float64)
        return LayerKV(self.tensors.send(empty), self.tensors.send(empty))

    def _read_pool(self, kv: LayerKV, slots: Tensor) -> Tensor:
        """Each slot's keys, then its values."""
        pool = self.tensors.fetch(torch.cat([kv.keys, kv.values], dim=2)).flatten(0, 1)
        assert pool.index_fill(0, slots.long(), math.nan).isnan().all(), "Other slots were written."
        return pool[slots]


CASES: list[Callable[[Bench], Case]] = [
    Bench.linear,
    Bench.logits,
    Bench.rms_norm,
    Bench.rms_norm_of_heads,
    Bench.rms_norm_of_large_values,
    Bench.rotate,
    Bench.gate,
    Bench.write_kv,
    Bench.attention_input,
    Bench.gated_projection,
    Bench.residual_projection,
    Bench.route,
    Bench.experts,
    Bench.mixture_of_experts,
]


each_case = pytest.mark.parametrize("make_case", CASES)


@pytest.mark.parametrize("shape", SHAPES)
class KernelContract(TensorContract):
    """Ops that the provider lacks go to the platform's preferred providers, as in an engine."""

    kind = "kernels"

    @each_case
    def test_matches_the_reference(
        self, tensors: Tensors, shape: str, make_case: Callable[[Bench], Case]
    ) -> None:
        case = make_case(self._bench(tensors, shape))
        for count in TOKEN_COUNTS:
            tensors.assert_close(case.run(*(x[:count] for x in case.inputs)), case.expected[:count])

    @each_case
    def test_deterministic_result_ignores_the_batch(
        self, tensors: Tensors, shape: str, make_case: Callable[[Bench], Case]
    ) -> None:
        self.skip_unless_declared(Capability.DETERMINISTIC)
        case = make_case(self._bench(tensors, shape, deterministic=True))
        together = case.run(*case.inputs)
        tensors.assert_close(together, case.expected)
        for count in TOKEN_COUNTS:
            chosen = tensors.shuffled(len(together))[:count]
            result = case.run(*(x[chosen] for x in case.inputs))
            assert torch.equal(result, together[chosen]), f"A batch of {count} differs."

    @pytest.mark.parametrize("check", [recurrent.check_causal_conv, recurrent.check_gated_delta])
    def test_recurrent_ops_go_on_from_their_state(
        self, tensors: Tensors, shape: str, check: Callable[..., None]
    ) -> None:
        check(self._bench(tensors, shape).kernels, tensors, recurrent.SHAPES[shape])

    def test_prompts_attend_to_all_of_themselves_and_to_no_other(
        self, tensors: Tensors, shape: str
    ) -> None:
        lengths, heads, dim = [19, 1, 23, 70, 20], SHAPES[shape].heads, SHAPES[shape].head_dim
        attend = build_kernels(self, tensors).prompt_attention(PromptSpans(lengths=lengths))
        for _layer in range(2):
            qkv, expected = tensors.normal(sum(lengths), 3, heads, dim), []
            for part in torch.split(qkv, lengths):
                queries, keys, values = part.permute(1, 2, 0, 3)
                weights = (queries @ keys.mT * dim**-0.5).softmax(-1)
                expected.append((weights @ values).transpose(0, 1))
            tensors.assert_close(tensors.fetch(attend(tensors.send(qkv))), torch.cat(expected))

    def _bench(self, tensors: Tensors, shape: str, *, deterministic: bool = False) -> Bench:
        kernels = build_kernels(self, tensors, deterministic=deterministic)
        return Bench(kernels, tensors, SHAPES[shape])


def build_kernels(
    suite: TensorContract, tensors: Tensors, *, deterministic: bool = False
) -> Kernels:
    context = KernelContext(
        platform=tensors.platform, dtype=tensors.dtype, deterministic=deterministic
    )
    for entry in reversed(suite.engine_setup.preferred(suite.kind)):
        if entry.name != suite.entry.name:
            context = replace(context, fallback=suite.engine_setup.build(entry, context))
    kernels: Kernels = suite.build(context)
    return kernels


def _refuse_to_attend(layer: int, queries: Tensor, sinks: Tensor | None = None) -> NoReturn:
    pytest.fail("The block must leave attention to the model.")


def _linear(x: Tensor, weights: dict[str, Tensor], name: str) -> Tensor:
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def _norm(x: Tensor, weights: dict[str, Tensor], name: str) -> Tensor:
    return x / (x.square().mean(dim=-1, keepdim=True) + EPS).sqrt() * weights[f"{name}.weight"]


def _rotate(x: Tensor, table_rows: Tensor) -> Tensor:
    width = table_rows.shape[1]
    cos, sin = (half.repeat(1, 2)[:, None] for half in table_rows.chunk(2, dim=1))
    quarter_turned = torch.cat([-x[..., width // 2 : width], x[..., : width // 2]], dim=-1)
    return torch.cat([x[..., :width] * cos + quarter_turned * sin, x[..., width:]], dim=-1)


def _attention_input(
    hidden: Tensor, table_rows: Tensor, weights: dict[str, Tensor], shape: LayerShape
) -> Tensor:
    """The heads of the queries, keys and values, in that order."""
    projected = _linear(_norm(hidden, weights, "norm"), weights, "qkv")
    heads = projected.view(len(hidden), -1, shape.head_dim)
    queries, keys, values = heads.tensor_split([shape.heads, shape.heads + shape.kv_heads], dim=1)
    if shape.head_norms:
        queries, keys = _norm(queries, weights, "query_norm"), _norm(keys, weights, "key_norm")
    return torch.cat([_rotate(queries, table_rows), _rotate(keys, table_rows), values], dim=1)
