"""The suite for `Model` providers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graftwork.api import (
    AttentionSpec,
    Batch,
    LayerKV,
    Loader,
    LoaderContext,
    Model,
    ModelContext,
    Platform,
    Sequences,
    Source,
    WeightRequest,
)
from graftwork.testing.base import Contract
from graftwork.testing.formulas import plain_attention
from graftwork.testing.tensors import usual_kernels

Reference = Callable[[list[int]], Tensor]
Span = tuple[int, int, int]
"""A request, and the start and end of the positions that a step computes for it."""

_LENGTHS = (45, 30, 7)
_READS_VALUES = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}


class ModelContract(Contract):
    """Define two fixtures, and parametrize them to cover each variant of the architecture.

    `checkpoint` is the path of a small model whose every tensor is random, norms and biases too.
    `reference` maps a list of ids to `[tokens, vocab]` logits from another implementation.
    """

    kind = "model"
    tolerance: ClassVar[float] = 5e-4
    """The largest difference between float32 logits."""

    @pytest.fixture
    def loader(self, checkpoint: str) -> Loader:
        context = LoaderContext(source=Source(path=checkpoint))
        entries = self.engine_setup.candidates("loader", subject=checkpoint)
        loaders: Iterator[Loader] = (self.engine_setup.build(e, context) for e in entries)
        return next(loader for loader in loaders if loader.has_weights())

    @pytest.fixture
    def model(self, loader: Loader, platform: Platform) -> Model:
        """The model, with its weights not yet loaded."""
        config = loader.config()
        model: Model = self.build(
            ModelContext(
                config=config,
                context_length=config.max_length,
                device=platform.device,
                dtype=torch.float32,
                kernels=usual_kernels(self, platform, torch.float32),
            )
        )
        return model

    @pytest.fixture
    def bench(self, model: Model, loader: Loader) -> "_Bench":
        for name, tensor in _stored_weights(model, loader):
            model.context.weights[name].copy_(tensor)
        return _Bench(model)

    def test_handles_its_own_architecture_alone(self, loader: Loader) -> None:
        if handles := self.entry.provider.handles:
            assert handles(loader.config().architecture)
            assert not handles("NoSuchArchitectureForCausalLM")

    def test_declares_exactly_the_stored_weights(self, model: Model, loader: Loader) -> None:
        stored = [(name, tuple(tensor.shape)) for name, tensor in _stored_weights(model, loader)]
        assert sorted(stored) == sorted(_request(model).shapes.items())

    def test_matches_the_reference(self, bench: "_Bench", reference: Reference) -> None:
        (logits,) = bench.step([(0, 0, _LENGTHS[0])])
        self._assert_close(logits, reference(bench.token_ids[0]))

    def test_chunks_agree_with_the_whole(self, bench: "_Bench") -> None:
        cuts = (0, 1, 18, 19, 20, _LENGTHS[0])
        chunks = [bench.step([(0, start, end)])[0] for start, end in pairwise(cuts)]
        self._assert_close(torch.cat(chunks), bench.step([(0, 0, _LENGTHS[0])])[0])

    def test_a_padded_mixed_batch_agrees_with_its_requests_alone(self, bench: "_Bench") -> None:
        bench.step([(0, 0, _LENGTHS[0] - 1), (1, 0, 11)], padding=3)
        spans = [(2, 0, _LENGTHS[2]), (0, _LENGTHS[0] - 1, _LENGTHS[0]), (1, 11, _LENGTHS[1])]
        for (request, start, end), logits in zip(spans, bench.step(spans, padding=5), strict=True):
            self._assert_close(logits, bench.step([(request, 0, end)])[0][start:])

    def test_never_reads_a_value_on_the_host(self, bench: "_Bench") -> None:
        log, kernels = _CallLog(), bench.kernels
        # Where nothing is recorded, this one op may read values.
        with mock.patch.object(kernels, "experts", log.excusing(kernels.experts)), log:
            bench.step([(0, 0, 9), (1, 0, 1)], padding=2)
        assert not log.names & _READS_VALUES

    def _assert_close(self, actual: Tensor, expected: Tensor) -> None:
        torch.testing.assert_close(actual.cpu(), expected.cpu(), atol=self.tolerance, rtol=0)


def _request(model: Model) -> WeightRequest:
    context = model.context
    shapes = {name: tuple(tensor.shape) for name, tensor in context.weights.items()}
    return WeightRequest(shapes=shapes, dtype=context.dtype, device=context.device)


def _stored_weights(model: Model, loader: Loader) -> Iterator[tuple[str, Tensor]]:
    for stored_name, tensor in loader.weights(_request(model)):
        if (name := model.weight_name(stored_name)) is not None:
            conversion = model.context.conversion(name)
            assert conversion, f"The model has no place for {stored_name}."
            assert tuple(tensor.shape) == tuple(conversion.shape), f"{stored_name} is misshapen."
            yield from conversion.apply(tensor)


class _CallLog(TorchFunctionMode):
    def __init__(self) -> None:
        self.names: set[str] = set()

    def excusing(self, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*arguments: Any) -> Tensor:
            before = set(self.names)
            result = op(*arguments)
            self.names = before
            return result

        return run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", ""))
        return func(*args, **kwargs or {})


class _Bench:
    """Runs a model on a few fixed requests. Each has one page of KV, long enough for all of it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._context = context = model.context
        self.kernels = context.kernels
        generator = torch.Generator().manual_seed(0)
        self.token_ids: list[list[int]] = [
            torch.randint(context.config.vocab_size, (length,), generator=generator).tolist()
            for length in _LENGTHS
        ]
        self._kv = [self._layer(spec) for spec in context.attention_layers]
        self._states = [
            [
                torch.empty(len(_LENGTHS), *shape, dtype=dtype, device=context.device)
                for shape, dtype in spec.states
            ]
            for spec in context.recurrent_layers
        ]

    def step(self, spans: Sequence[Span], padding: int = 0) -> list[Tensor]:
        """The logits at each span's positions."""
        tokens = [
            (self.token_ids[request][position], position, (request + 1) * _LENGTHS[0] + position)
            for request, start, end in spans
            for position in range(start, end)
        ]
        device = self._context.device
        columns = torch.tensor(tokens + [(0, 0, 0)] * padding, dtype=torch.int32, device=device)
        token_ids, positions, slots = columns.T.contiguous()
        batch = Batch(
            token_ids=token_ids,
            positions=positions,
            slots=[slots] * len(self._kv),
            kv=self._kv,
            attend=partial(self._attend, spans),
            recur=partial(self._recur, spans),
        )
        hidden = self._model.forward(batch)
        assert len(hidden) == len(token_ids)
        logits = torch.full(
            (len(tokens), self._context.config.vocab_size), torch.nan, device=device
        )
        self._model.logits(hidden[: len(tokens)], logits)
        return list(logits.split_with_sizes([end - start for _, start, end in spans]))

    def _layer(self, spec: AttentionSpec) -> LayerKV:
        shape = (len(_LENGTHS) + 1, _LENGTHS[0], spec.num_kv_heads, spec.head_dim)
        keys = torch.full(shape, torch.nan, device=self._context.device)
        return LayerKV(keys, keys[..., : spec.value_dim] if spec.value_dim else keys.clone())

    def _attend(
        self, spans: Sequence[Span], layer: int, queries: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        spec, kv = self._context.attention_layers[layer], self._kv[layer]
        assert queries.shape[1:] == (spec.num_heads, spec.head_dim)
        assert (sinks is not None) == spec.sinks
        # Padding stays NaN, which spreads to any request that the model mixes it with.
        out = queries.new_full((*queries.shape[:2], spec.out_dim), torch.nan)
        offset = 0
        for request, start, end in spans:
            own = slice(offset, offset := offset + end - start)
            keys, values = kv.keys[request + 1, :end], kv.values[request + 1, :end]
            out[own] = plain_attention(spec, queries[own], keys, values, sinks)
        return out

    def _recur(
        self, spans: Sequence[Span], layer: int, advance: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        spec, states = self._context.recurrent_layers[layer], self._states[layer]
        assert tuple(x.shape[1] for x in inputs) == spec.input_widths
        out = inputs[0].new_full((len(inputs[0]), spec.output_width), torch.nan)
        integers = partial(torch.tensor, dtype=torch.int32, device=out.device)
        offset = 0
        for request, start, end in spans:
            for state in () if start else states:
                state[request] = 0
            slots, count = integers([request]), end - start
            sequences = Sequences(slots=slots, bounds=integers([0, count]), lengths=[count])
            own = slice(offset, offset := offset + count)
            out[own] = advance(
                sequences if count > 1 else Sequences(slots=slots),
                states,
                *(x[own] for x in inputs),
            )
        return out
