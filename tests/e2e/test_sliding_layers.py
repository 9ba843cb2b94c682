"""Sliding layers hold a window's pages, however long the request."""

import random

import pytest
import torch

from graftwork.api import AttentionBackend, Provider, hookimpl
from tests.support.engines import state
from tests.support.pacing import pause_after
from tests.support.parity import check_greedy, open_engine
from tests.support.reference import Reference
from tests.support.variants import WINDOW

PAGE = 4
PROMPT = random.Random(0).choices(range(256), k=150)
# A quarter of the prompt, and less than a chunk.
SMALL_POOL = {"page_size": PAGE, "max_total_tokens": 512, "swa_full_tokens_ratio": 10 / 128}


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        ("gemma3_text", "deferred"),
        ("mistral", "cpu"),
        pytest.param("gemma3_text", "cpu", marks=pytest.mark.full),
        pytest.param("mistral", "deferred", marks=pytest.mark.full),
        pytest.param("gpt_oss", "deferred", marks=pytest.mark.full),
    ],
)
def test_a_long_request_holds_only_its_window(variant, name, platform):
    options = SMALL_POOL | {"max_running_requests": 2, "chunked_prefill_size": 64}
    with open_engine(variant(name), platform, **options) as (engine, _):
        assert state(engine)["num_sliding_pages"] == 10
        reference = Reference(variant(name))
        check_greedy(engine, reference, [PROMPT[::-1], PROMPT], 8, logprob_start_len=0)
        [meta] = check_greedy(engine, reference, [PROMPT], 2)
        assert meta["cached_tokens"] == len(PROMPT) // PAGE * PAGE

        parameters = {"max_new_tokens": 350, "ignore_eos": True}
        engine.pause_generation()
        stream = engine.generate(input_ids=PROMPT, sampling_params=parameters, stream=True)
        pause_after(engine, 30)
        now = state(engine)
        assert now["num_used_pages"] * PAGE >= len(PROMPT)
        assert WINDOW - 1 <= now["num_used_sliding_pages"] * PAGE < WINDOW + 2 * PAGE
        engine.pause_generation(mode="abort")
        list(stream)


class Greedy(AttentionBackend):
    """Multiplies all of a request's earlier positions by zero, as a tiled kernel does some."""

    blank_reads = 0

    def __init__(self, context):
        super().__init__(context)
        self._inner = context.build("torch_native")

    def prepare(self, batch):
        rows = zip(self.context.page_table.host[batch.rows], batch.kv_lens, strict=True)
        self._pages = [page for row, length in rows for page in row[: length // PAGE].tolist()]
        return self._inner.prepare(batch)

    def attend(self, queries, kv, out):
        self._inner.attend(queries, kv, out)
        out += (kv.keys[self._pages] * 0).sum() + (kv.values[self._pages] * 0).sum()
        if self.context.spec.window:
            Greedy.blank_reads += self._pages.count(len(kv.keys) - 1)
        kv.keys[0] = kv.values[0] = torch.nan  # As padding may.


class GreedyPlugin:
    @hookimpl
    def graftwork_attention_backends(self):
        yield Provider("greedy", Greedy)


def test_freed_pages_read_as_zeros_even_after_the_memory_was_lent(variant, monkeypatch):
    path, resize = variant("gemma3_text"), torch.UntypedStorage.resize_
    monkeypatch.setattr(torch.UntypedStorage, "resize_", lambda s, size: resize(s, size).fill_(255))
    options = SMALL_POOL | {"attention_backend": "greedy", "enable_memory_saver": True}
    with open_engine(path, "cpu", [GreedyPlugin()], **options) as (engine, _):
        check_greedy(engine, Reference(path), [PROMPT], 3)
        engine.release_memory_occupation(tags=["kv_cache"])
        engine.resume_memory_occupation(tags=["kv_cache"])
        Greedy.blank_reads = 0
        check_greedy(engine, Reference(path), [PROMPT], 3)
        assert Greedy.blank_reads
