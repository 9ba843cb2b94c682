"""The suite for `Kernels` on packed weights: each layout, against float64 on the host."""

import math
from collections.abc import Callable
from dataclasses import replace

import pytest
import torch
from torch import Tensor

from graftwork import layers
from graftwork.api import (
    Capability,
    Experts,
    Kernels,
    Matrix,
    Packed,
    Packing,
    Quantization,
    QuantizationContext,
    Recipe,
)
from graftwork.testing.kernels import SHAPES, TOKEN_COUNTS, Bench, Case, build_kernels
from graftwork.testing.tensors import TensorContract, Tensors

_ROW = 0
"""Stands for a group as long as the row."""
_TABLE = tuple(math.sinh((code - 7) / 4) for code in range(16))
_HALF, _BRAIN, _FULL = torch.float16, torch.bfloat16, torch.float32

# With the sizes of the hidden and inner states.
PACKINGS = {
    "int4": (Packing(codes="int4", group=128, scale_dtype=_HALF, offsets=True), 256, 384),
    "int4-small": (Packing(codes="int4", group=16, scale_dtype=_FULL, offsets=True), 96, 160),
    "int4-long": (Packing(codes="int4", group=32, scale_dtype=_HALF), 8288, 32),
    "e2m1": (Packing(codes="e2m1", group=32, scale_dtype=_BRAIN), 160, 96),
    "table": (Packing(codes="table", group=96, scale_dtype=_FULL, table=_TABLE), 192, 96),
    "int8": (Packing(codes="int8", group=16, scale_dtype=_HALF, offsets=True), 96, 160),
    "e4m3": (Packing(codes="e4m3", group=_ROW, scale_dtype=_FULL), 160, 96),
    "int8-rounding": (Packing(codes="int8", group=_ROW, scale_dtype=_FULL), 288, 96),
    "int8-blocks-rounding": (Packing(codes="int8", group=128, scale_dtype=_FULL), 256, 384),
    "e4m3-rounding": (Packing(codes="e4m3", group=_ROW, scale_dtype=_FULL), 288, 96),
    "e4m3-blocks-rounding": (Packing(codes="e4m3", group=128, scale_dtype=_FULL), 256, 384),
}
_ROUNDING_ERRORS = {"int8": 0.08, "e4m3": 0.35}
"""What exact rounding of the inputs can cost. A gate costs most, as it multiplies two sums."""


class _Everything(Quantization):
    def __init__(self, context: QuantizationContext, packing: Packing) -> None:
        super().__init__(context)
        self._packing = packing

    def recipe(self, matrix: Matrix) -> Recipe | None:
        if matrix.name == "router.weight":
            return None
        packing = replace(self._packing, group=self._packing.group or matrix.shape[-1])
        return Recipe(stored={}, convert=lambda: pytest.fail("Nothing is loaded."), packing=packing)


class PackedBench(Bench):
    def __init__(self, kernels: Kernels, tensors: Tensors, name: str) -> None:
        packing, hidden, inner = PACKINGS[name]
        shape = SHAPES["odd" if packing.offsets else "plain"]
        super().__init__(kernels, tensors, replace(shape, hidden=hidden, inner=inner, heads=3))
        self.packing = replace(packing, rounds_inputs=name.endswith("rounding"))
        context = QuantizationContext(device=self.context.device, dtype=tensors.dtype)
        self.context = replace(self.context, quantization=_Everything(context, self.packing))
        self._packed: dict[str, Packed] = {}

    def logits(self) -> Case:
        layer, x = self._linear("head", self.shape.hidden, 203), self._tokens(self.shape.hidden)
        weight = self._load()["head.weight"]

        def logits(x: Tensor) -> Tensor:
            out = self.tensors.send(torch.full((len(x), 203), math.nan, dtype=torch.float32))
            assert isinstance(layer.weight, Packed)
            self.kernels.packed_linear(x, layer.weight, None, out)
            return out

        return Case((x,), self._op(logits, torch.float32), x @ weight.T)

    def _linear(self, name: str, inputs: int, outputs: int) -> layers.Linear:
        linear = super()._linear(name, inputs, outputs)
        if isinstance(linear.weight, Packed):
            self._packed[f"{name}.weight"] = linear.weight
        return linear

    def _load(self) -> dict[str, Tensor]:
        while self.context.packed:
            del self.context.weights[self.context.packed.pop()]
        return super()._load() | {name: self._fill(held) for name, held in self._packed.items()}

    def _experts(self) -> tuple[Experts, Callable[[], Experts]]:
        (plain, load), shape = super()._experts(), self.shape
        sizes = shape.num_experts, shape.hidden, shape.inner
        stacks = layers.stack_experts(self.context, "experts", *sizes, "silu", None)
        gate_up, down = stacks.gate_up, stacks.down
        assert isinstance(gate_up, Packed)
        assert isinstance(down, Packed)
        return (
            replace(plain, gate_up=gate_up, down=down),
            lambda: replace(load(), gate_up=self._fill(gate_up), down=self._fill(down)),
        )

    def _fill(self, held: Packed) -> Tensor:
        """Write random contents, and return what they stand for."""
        packing, generator, send = held.packing, self.tensors.generator, self.tensors.send
        codes = torch.randint(256, held.codes.shape, generator=generator, dtype=torch.uint8)
        if packing.codes == "e4m3":
            codes[codes % 128 == 127] = 0  # NaN
            values = codes.view(torch.float8_e4m3fn).double()
        elif packing.codes == "int8":
            values = codes.view(torch.int8).double()
        else:
            nibbles = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)
            values = torch.tensor(packing.values, dtype=torch.float64)[nibbles.long()]
        held.codes.copy_(send(codes))

        def draw(target: Tensor, size: float) -> Tensor:
            spread = torch.rand(target.shape, generator=generator) * 2 - 1
            drawn = ((spread + spread.sign() / 2) * size).to(target.dtype).float()
            target.copy_(send(drawn))
            return drawn.double().repeat_interleave(packing.group, dim=-1)

        size = held.shape[-1] ** -0.5
        weight = values * draw(held.scales, size / float(values.std()))
        return weight if held.offsets is None else weight + draw(held.offsets, size / 2)


CASES: list[Callable[[PackedBench], Case]] = [
    PackedBench.linear,
    PackedBench.logits,
    PackedBench.attention_input,
    PackedBench.gated_projection,
    PackedBench.residual_projection,
    PackedBench.experts,
]


@pytest.mark.parametrize("packing", PACKINGS)
class PackedKernelContract(TensorContract):
    """Ops that the provider lacks go to the platform's preferred providers, as in an engine."""

    kind = "kernels"

    @pytest.mark.parametrize("make_case", CASES)
    def test_matches_the_reference(
        self, tensors: Tensors, packing: str, make_case: Callable[[PackedBench], Case]
    ) -> None:
        bench = PackedBench(build_kernels(self, tensors), tensors, packing)
        case = make_case(bench)
        for count in (1, 2, 5, max(TOKEN_COUNTS)):
            _assert_close(bench, case.run(*(x[:count] for x in case.inputs)), case.expected[:count])

    def test_many_tokens_match_the_reference(self, tensors: Tensors, packing: str) -> None:
        bench = PackedBench(build_kernels(self, tensors), tensors, packing)
        case, many = bench.residual_projection(), torch.arange(530) % max(TOKEN_COUNTS)
        _assert_close(bench, case.run(*(x[many] for x in case.inputs)), case.expected[many])

    def test_deterministic_result_ignores_the_batch(self, tensors: Tensors, packing: str) -> None:
        self.skip_unless_declared(Capability.DETERMINISTIC)
        bench = PackedBench(build_kernels(self, tensors, deterministic=True), tensors, packing)
        case = bench.linear()
        together = case.run(*case.inputs)
        _assert_close(bench, together, case.expected)
        assert torch.equal(case.run(*(x[-1:] for x in case.inputs)), together[-1:])


def _assert_close(bench: PackedBench, actual: Tensor, expected: Tensor) -> None:
    rounding = _ROUNDING_ERRORS[bench.packing.codes] if bench.packing.rounds_inputs else 0.0
    bench.tensors.assert_close(actual, expected, slack=rounding)
