"""The suite for `LoraBackend` providers: a few layers of awkward sizes, against float64."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch import Tensor

from graftwork import api, layers
from graftwork.testing.base import Contract, wait_until

_VOCAB = 333
_IDLE = api.QueueView(is_busy=False, is_passed_over=lambda _: False)


class SampleModel(api.Model):
    """One layer or block of each kind. The suite runs them one at a time."""

    def __init__(self, kernels: api.Kernels, hidden: int, inner: int) -> None:
        context = api.ModelContext(
            config=api.ModelConfig(architecture="Any", vocab_size=_VOCAB, max_length=64),
            context_length=64,
            device=kernels.context.platform.device,
            dtype=kernels.context.dtype,
            kernels=kernels,
        )
        super().__init__(context)
        norm = layers.RMSNorm(context, "norm", hidden, 1e-5)
        self.embedding = layers.Embedding(context, "embed", hidden)
        self.qkv = layers.Linear(context, hidden, {"q": hidden, "k": hidden // 4, "v": hidden // 4})
        self.gates = [
            layers.GatedProjection(
                context, norm=norm, gate_up=layers.Linear(context, hidden, sizes), activation="silu"
            )
            for sizes in ({"gate": inner, "up": inner}, {"gate_up": 2 * inner})
        ]
        self.down = layers.ResidualProjection(
            context, layers.Linear(context, inner, {"down": hidden})
        )
        self.head = layers.LogitsHead(context, "head", hidden)

    def forward(self, batch: api.Batch) -> Tensor:
        return self.embedding(batch.token_ids)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.head(hidden, out)


class LoraContract(Contract):
    """Implement `write`. The backend must have a slot for each of `ranks`."""

    kind = "lora"
    dtype: ClassVar[str] = "float32"
    """The model's type, by its name in torch."""
    sizes: ClassVar[tuple[int, int]] = (136, 70)
    """The test model's hidden and inner sizes."""
    ranks: ClassVar[Sequence[int]] = (16, 3, 40)
    """One adapter of each is loaded."""
    token_counts: ClassVar[Sequence[int]] = (1, 200, 1500)
    """The sizes of the steps that are tried."""

    def write(self, folder: Path, matrices: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Save an adapter that adds `x @ A.T @ B.T` in each layer, given its A and B by prefix.

        `embed` is the embedding, whose `x` is one-hot.
        """
        raise NotImplementedError

    @pytest.fixture
    def backend(self, platform: api.Platform, tmp_path: Path) -> Iterator[api.LoraBackend]:
        """With an adapter for each of `ranks`, named by its index."""
        setup, dtype = self.engine_setup, getattr(torch, self.dtype)
        kernels = api.KernelContext(platform=platform, dtype=dtype)
        torch.manual_seed(0)
        self._model = model = SampleModel(
            setup.build(setup.choose("kernels"), kernels), *self.sizes
        )
        self._weights = {k.removesuffix(".weight"): w for k, w in model.context.weights.items()}
        self._weights.pop("norm").fill_(1)
        for weight in self._weights.values():
            weight.normal_(0, weight.shape[1] ** -0.5)
        paths = {str(index): tmp_path / str(index) for index in range(len(self.ranks))}
        self._deltas = [self._make(path, index) for index, path in enumerate(paths.values())]
        context = api.LoraContext(
            platform=platform, model=model, max_tokens=max(self.token_counts), initial=paths
        )
        with closing(self.build(context)) as backend:
            yield backend

    def test_each_token_gets_its_own_adapter(self, backend: api.LoraBackend) -> None:
        slots = self._take_slots(backend)
        for count in self.token_counts:
            self._check_a_mixed_step(backend, slots, count, len(self.ranks) - 1)

    def test_a_name_that_is_loaded_again_gets_its_new_contents(
        self, backend: api.LoraBackend, tmp_path: Path
    ) -> None:
        before = backend.acquire("before", "0")
        backend.release("before")
        wait_until(backend.unload("0"))
        self._deltas[0] = self._make(tmp_path / "new", 0)
        wait_until(backend.load(api.AdapterSource(name="0", path=str(tmp_path / "new"))))
        assert backend.acquire("after", "0") != before, "The old adapter's KV would be reused."
        self._check_a_mixed_step(backend, self._take_slots(backend), count=1, first=0)

    def test_lost_buffers_are_restored(self, backend: api.LoraBackend) -> None:
        slots = self._take_slots(backend)
        for buffer in backend.buffers:
            buffer.zero_()
        backend.restore()
        self._check_a_mixed_step(backend, slots, count=1, first=0)

    def test_a_step_without_adapters_applies_none(self, backend: api.LoraBackend) -> None:
        assert not backend.select(np.full(2, -1, np.int32))
        self._check(torch.full((2,), -1, device=self._model.context.device))

    def test_unloading_waits_for_each_release(self, backend: api.LoraBackend) -> None:
        first, same, other = (backend.acquire(id_, id_[0]) for id_ in ("0a", "0b", "1a"))
        assert first == same != other
        is_done = backend.unload("0")
        with pytest.raises(api.RequestError):
            backend.acquire("0c", "0")
        backend.release("0a")
        assert not is_done()
        backend.release("0b")
        assert is_done()
        assert "0" not in backend.loaded

    def _take_slots(self, backend: api.LoraBackend) -> list[int]:
        """That of each adapter, and then -1."""
        names, slots = [str(index) for index in range(len(self.ranks))], {}
        for name in names:
            backend.acquire(name, name)
            backend.ask_for_slot(name)

        def advance() -> bool:
            for change in backend.advance(_IDLE):
                assert change.slot is not None, change.refusal
                slots[change.request_id] = change.slot
            return len(slots) == len(names)

        wait_until(advance)
        return [*(slots[name] for name in names), -1]

    def _check_a_mixed_step(
        self, backend: api.LoraBackend, slots: list[int], count: int, first: int
    ) -> None:
        adapters = np.random.default_rng(count).integers(-1, len(self.ranks), count)
        adapters[0] = first
        assert backend.select(np.array(slots, np.int32)[adapters])
        self._check(torch.from_numpy(adapters).to(self._model.context.device))

    def _make(self, folder: Path, index: int) -> dict[str, Tensor]:
        """Returns each delta, laid out like its weight. The second adapter lacks some."""
        matrices, deltas, rank = {}, {}, self.ranks[index]
        for name, weight in self._weights.items():
            if index != 1 or name not in ("k", "gate"):
                outputs, inputs = weight.T.shape if name == "embed" else weight.shape
                a, b = (
                    torch.randn(rank, inputs) / inputs**0.5,
                    torch.randn(outputs, rank) / rank**0.5,
                )
                matrices[name] = a, b
                deltas[name] = (a.T @ b.T if name == "embed" else b @ a).to(weight.device)
        folder.mkdir()
        self.write(folder, matrices)
        return deltas

    def _check(self, adapters: Tensor) -> None:
        model, count, device = self._model, len(adapters), adapters.device

        def expected(names: Sequence[str], x: Tensor) -> Tensor:
            results = []
            for deltas in (*self._deltas, {}):
                own = torch.cat([self._weights[n].double() + deltas.get(n, 0) for n in names])
                results.append(x.double() @ own.T if x.is_floating_point() else own[x])
            return torch.stack(results)[adapters, torch.arange(count, device=device)]

        def compare(actual: Tensor, wanted: Tensor) -> None:
            error = (actual - wanted).abs() / (wanted.abs() + wanted.std())
            assert error.max() < (1e-4 if self.dtype == "float32" else 0.1)

        x, wide = (torch.randn(count, n, device=device).to(model.context.dtype) for n in self.sizes)
        ids = torch.randint(_VOCAB, (count,), device=device, dtype=torch.int32)
        compare(model.embedding(ids), expected(["embed"], ids))
        compare(model.qkv(x), expected(["q", "k", "v"], x))
        for block in model.gates:
            gates, ups = expected(list(block.gate_up.sizes), block.norm(x)).chunk(2, dim=1)
            compare(block.run(x), torch.nn.functional.silu(gates) * ups)
        compare(model.down.run(wide, x.clone()), x + expected(["down"], wide))
        model.logits(x, logits := x.new_empty(count, _VOCAB, dtype=torch.float32))
        compare(logits, expected(["head"], x))
