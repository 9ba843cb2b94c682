"""Takes a platform through every call that it makes to its vendor."""

import numpy as np
import torch

from graftwork.api import (
    AttentionBatch,
    AttentionContext,
    AttentionSpec,
    KVLayout,
    LayerKV,
    PageTable,
    PlatformContext,
)
from graftwork.registry import Setup
from tests.hardware.simulated import Simulated

SPEC = AttentionSpec(num_heads=2, num_kv_heads=1, head_dim=16, scale=1.0)


def build(vendor, options=(), **context):
    setup = Setup({"plugins": [Simulated()], "device": f"simulated_{vendor}", **dict(options)})
    return setup.build(setup.platform, PlatformContext(**context))


def exercise(platform):
    with platform.activate():
        platform.choose_dtype(None)
        platform.kv_budget(lambda: None)
        buffer = platform.upload(np.ones(4, np.float32))
        side = platform.launch_beside(lambda: None)
        side.join()
        side.is_done()
        if platform.recorder:
            platform.recorder.record(lambda: buffer * 2)()
            platform.recorder.record(lambda: buffer.sum().item())
        platform.download(buffer).wait()


def build_ascend(platform, phase, spec=SPEC, dtype=torch.float16, page_size=16):
    table = np.zeros((1, 1), np.int32)
    context = AttentionContext(
        platform=platform,
        phase=phase,
        spec=spec,
        dtype=dtype,
        layout=KVLayout(page_size=page_size, dtype=dtype),
        page_table=PageTable(torch.from_numpy(table), table),
        max_requests=1,
        max_tokens=2,
    )
    setup = Setup({"plugins": [Simulated()]})
    return setup.build(setup.lookup("attention", "simulated_ascend"), context)


def exercise_ascend(platform):
    pool = torch.zeros(1, 16, 1, 16).half()
    for phase, count in (("decode", 1), ("prefill", 2)):
        backend, lengths = build_ascend(platform, phase), np.full(1, count, np.int32)
        rows, heads = np.zeros(1, np.int32), torch.zeros(count, 2, 16).half()
        backend.prepare(
            AttentionBatch(rows=rows, query_lens=lengths, kv_lens=lengths, num_padded=count)
        )
        backend.attend(heads, LayerKV(pool, pool), heads)
