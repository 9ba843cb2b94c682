"""Compiles what the Triton providers would launch on a GPU that isn't here: `python -m ... TARGET`.

It drives the real providers on tensors without storage, and prints facts about each kernel as JSON.
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton

from graftwork import api, layers
from graftwork.api.kernels import Experts, Routing
from graftwork.registry import Setup
from graftwork.testing.adapters import SampleModel
from graftwork.testing.packed_kernels import PACKINGS
from tests.triton.chips import CHIPS

SPEC = api.AttentionSpec(num_heads=32, num_kv_heads=8, head_dim=128, scale=0.1)
SPECIAL = (
    replace(SPEC, head_dim=256, softcap=50.0, window=4096),
    replace(SPEC, num_heads=64, head_dim=64, sinks=True),
    replace(SPEC, num_heads=128, num_kv_heads=1, head_dim=576, value_dim=512),
)
HIDDEN, INNER, VOCAB, DTYPE = 4096, 14336, 128_256, torch.bfloat16
DEVICE = torch.device("meta")
PLATFORM = SimpleNamespace(device=DEVICE, upload=lambda array, into: into)


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def compile_instead_of_launching(chip):
    """Returns a dict that fills with the compiled kernels."""
    triton.runtime.driver.set_active(chip.driver())
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **keywords):
        kernel = run(self, *args, warmup=True, **keywords)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return compiled


def build(kind, context):
    setup = Setup({"shared_prefix_min_saving": 0})
    return setup.build(setup.lookup(kind, "triton"), context)


def pool(spec=SPEC, dtype=DTYPE):
    keys = empty(4, 16, spec.num_kv_heads, spec.head_dim, dtype=dtype)
    return api.LayerKV(keys, keys, empty(spec.num_heads) if spec.sinks else None)


def packed(packing, *shape):
    packing = replace(packing, group=packing.group or shape[-1])
    codes = empty(*shape[:-1], shape[-1] * packing.bits // 8, dtype=torch.uint8)
    scales = empty(*shape[:-1], shape[-1] // packing.group, dtype=packing.scale_dtype)
    table = empty(16, dtype=torch.float32)
    return api.Packed(packing, codes, scales, scales if packing.offsets else None, values=table)


def run_packed():
    kernels = build("kernels", api.KernelContext(platform=PLATFORM, dtype=DTYPE))
    for name, (packing, *_) in PACKINGS.items():
        packing = replace(packing, rounds_inputs=name.endswith("rounding"))
        weight = packed(packing, HIDDEN, 3072)
        for tokens in (1, 9, 200, 4000):
            kernels.packed_linear(empty(tokens, 3072), weight, None, empty(tokens, HIDDEN))
    run_blocks(deterministic=False, token_counts=(1, 100), packing=PACKINGS["int4"][0])
    e2m1 = PACKINGS["e2m1"][0]
    run_experts(Experts(gate_up=packed(e2m1, 128, 1536, 2048), down=packed(e2m1, 128, 2048, 768)))


def run_experts(experts):
    kernels = build("kernels", api.KernelContext(platform=PLATFORM, dtype=DTYPE))
    grouped = Routing(scoring="sigmoid", num_groups=8, group_best=2, top_groups=4, top_k=8)
    for tokens, routing in [(1, Routing(top_k=8)), (64, grouped), (4096, grouped)]:
        chosen = kernels.route(empty(tokens, 128, dtype=torch.float32), routing)
        kernels.experts(empty(tokens, 2048), *chosen, experts)


def run_recurrent():
    kernels = build("kernels", api.KernelContext(platform=PLATFORM, dtype=DTYPE))
    slots, bounds = empty(2, dtype=torch.int32), empty(3, dtype=torch.int32)
    decay, state = empty(2, 32, dtype=torch.float32), empty(3, 32, 128, 128, dtype=torch.float32)
    chunks = api.Sequences(slots=slots, bounds=bounds, lengths=[1, 99])
    for tokens, sequences in [(2, api.Sequences(slots=slots)), (100, chunks)]:
        x = kernels.causal_conv(empty(tokens, 8192), empty(8192, 4), empty(3, 3, 8192), sequences)
        kernels.gated_delta(x, empty(tokens, 64), decay, state, sequences)
        kernels.linear(empty(tokens, 2048), empty(1, 2048), None)  # A shared expert's gate.


def run_blocks(deterministic, token_counts=(1, 9, 100, 4000), kv_dtype=DTYPE, packing=None):
    kernels = build(
        "kernels", api.KernelContext(platform=PLATFORM, dtype=DTYPE, deterministic=deterministic)
    )
    config = api.ModelConfig(architecture="Any", vocab_size=VOCAB, max_length=64)
    context = api.ModelContext(
        config=config, context_length=64, device=DEVICE, dtype=DTYPE, kernels=kernels
    )
    norm = layers.RMSNorm(context, "norm", HIDDEN, 1e-5)
    qkv = layers.Linear(context, HIDDEN, {"qkv": 48 * SPEC.head_dim})
    rotary = layers.Rotary(context, torch.ones(SPEC.head_dim // 2))
    inputs = [
        layers.AttentionInput(
            context, SPEC, norm=norm, qkv=qkv, rotary=rotary, query_norm=each, key_norm=each
        )
        for each in (None, layers.RMSNorm(context, "head", SPEC.head_dim, 1e-5))
    ]
    gate_up = layers.Linear(context, HIDDEN, {"gate_up": 2 * INNER})
    gated = layers.GatedProjection(context, norm=norm, gate_up=gate_up, activation="silu")
    down = layers.ResidualProjection(context, layers.Linear(context, INNER, {"down": HIDDEN}))
    for linear in (qkv, gate_up, down.linear) if packing else ():
        linear._parts = [packed(packing, *linear.weight.shape)]
    for tokens in token_counts:
        hidden, integers = empty(tokens, HIDDEN), empty(tokens, dtype=torch.int32)
        batch = api.Batch(
            token_ids=integers,
            positions=integers,
            slots=[integers] * 2,
            kv=[pool(dtype=kv_dtype)] * 2,
            attend=None,
        )
        for block in inputs:
            block.run(hidden, batch)
        down.run(gated.run(hidden), hidden)


def run_attention(phase, deterministic, queries=1, spec=SPEC, kv_dtype=DTYPE):
    host = np.zeros((4, 64), np.int32)
    context = api.AttentionContext(
        platform=PLATFORM,
        phase=phase,
        spec=spec,
        dtype=DTYPE,
        layout=api.KVLayout(page_size=16, dtype=kv_dtype),
        page_table=api.PageTable(empty(4, 64, dtype=torch.int32), host),
        max_requests=4,
        max_tokens=2 * queries,
        deterministic=deterministic,
    )
    backend, rows = build("attention", context), np.arange(2)
    shared = [api.SharedPrefix(0, 512, rows)]
    lengths = {"query_lens": np.full(2, queries), "kv_lens": np.full(2, 1000)}
    backend.prepare(api.AttentionBatch(rows=rows, **lengths, num_padded=2 * queries, shared=shared))
    heads = empty(2 * queries, spec.num_heads, spec.head_dim)
    backend.attend(heads, pool(spec, kv_dtype), heads)


def run_narrow_pool(kv_dtype):
    run_blocks(deterministic=False, token_counts=(1, 9), kv_dtype=kv_dtype)
    for spec in (SPEC, *SPECIAL):
        run_attention("prefill", deterministic=False, queries=900, spec=spec, kv_dtype=kv_dtype)
        run_attention("decode", deterministic=False, spec=spec, kv_dtype=kv_dtype)


def run_lora(max_rank, hidden=HIDDEN, inner=INNER):
    setup = Setup({"max_lora_rank": max_rank})
    kernels = build("kernels", api.KernelContext(platform=PLATFORM, dtype=DTYPE))
    model = SampleModel(kernels, hidden, inner)
    context = api.LoraContext(platform=PLATFORM, model=model, max_tokens=4000)
    backend = setup.build(setup.lookup("lora", "triton"), context)
    for tokens in (1, 256, 4000):
        backend.select(np.zeros(tokens, np.int32))
        x = model.embedding(empty(tokens, dtype=torch.int32))
        model.qkv(x)
        for gate in model.gates:
            model.down.run(gate.run(x), x)
        model.head(x, empty(tokens, 333, dtype=torch.float32))


def run_sampler():
    sampler = build("sampler", api.SamplerContext(platform=PLATFORM, vocab_size=VOCAB))
    floats, integers = empty(2, dtype=torch.float32), empty(2, dtype=torch.int32)
    tables = api.SamplingTables(
        temperature=floats, top_k=integers, top_p=floats, min_p=floats, seed=integers.long()
    )
    logits = empty(2, VOCAB, dtype=torch.float32)
    sampler.mask(logits, integers.long(), empty(2, -(-VOCAB // 32), dtype=torch.int32))
    sampler.sample(
        api.SamplingBatch(logits=logits, rows=integers, positions=integers, tables=tables)
    )


def facts_of(kernel):
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return {
        "name": kernel.name,
        "shared_memory": kernel.metadata.shared,
        "threads": kernel.metadata.num_warps * kernel.metadata.warp_size,
        "chained": "griddepcontrol" in code,
        "multiplies_fp8": bool(re.search(r"mma\S*e4m3|v_mfma\S*[fb][pf]8", code)),
        "uses_fnuz": "FNUZ" in kernel.asm["ttir"],
        "flushes_subnormals": bool(re.search(r"(mul|fma)\S*\.ftz|denorm_mode_32 [012]", code)),
    }


def main(name):
    chip = CHIPS[name]
    compiled = compile_instead_of_launching(chip)
    for deterministic in (False, True):
        run_blocks(deterministic)
        run_attention("prefill", deterministic)
    for spec in (SPEC, *SPECIAL):
        run_attention("prefill", deterministic=False, queries=900, spec=spec)
        run_attention("decode", deterministic=False, spec=spec)
    run_recurrent()
    run_experts(Experts(gate_up=empty(128, 1536, 2048), down=empty(128, 2048, 768)))
    run_packed()
    run_lora(16)
    run_lora(40, 456, 1210)
    run_sampler()
    run_narrow_pool(torch.float8_e4m3fn if chip.stores_e4m3 else torch.float8_e5m2)
    print(json.dumps([facts_of(kernel) for kernel in compiled.values()]))
    return compiled


if __name__ == "__main__":
    main(sys.argv[1])
