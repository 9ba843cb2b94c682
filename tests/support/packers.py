"""Writes quantized checkpoints without their packers, for tests that must be quick or offline.

tests/outside/test_packers.py checks the same formats on the real packers' files. Each function here
maps a name and a weight to the stored tensors, and the float32 weight that they stand for.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E2M1 = torch.cat([E2M1, -E2M1])
PROJECTIONS = r"(proj(_with_mqa)?|w[123])\.weight$"


def largest(weight, height, width):
    blocks = (min(height, len(weight)), min(width, weight.shape[1]))
    return functional.max_pool2d(weight[None], blocks, ceil_mode=True)[0]


def spread(grid, weight, height, width):
    rows, inputs = (torch.arange(size) for size in weight.shape)
    return grid.float()[rows // height][:, inputs // width]


def words(fields, bits):
    """Rows of unsigned fields as int32, lowest bits first."""
    each = np.unpackbits(fields.byte().numpy()[..., None], -1, bits, "little")
    stream = each.reshape(len(fields), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return torch.from_numpy(np.ascontiguousarray(np.packbits(stream, -1, "little"))).view(
        torch.int32
    )


def integers(weight, bits, width, symmetric):
    """Unsigned codes, float16 scales, unsigned zero points and their weight."""
    top, high, low = 2**bits - 1, largest(weight, 1, width), -largest(-weight, 1, width)
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).clamp(min=1e-4).half()
    zeros = (-low / scales).round().clamp(1, top)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    scale, zero = (spread(grid, weight, 1, width) for grid in (scales, zeros))
    codes = (weight / scale + zero).round().clamp(0, top)
    return codes, scales, zeros, (codes - zero) * scale


def by_part(name, **parts):
    return {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}


def eight_bits(name, weight, dtype=E4M3, block=(1, 1 << 20), scale="weight_scale", shape=None):
    scales = largest(weight.abs(), *block).clamp(min=1e-6) / (448 if dtype == E4M3 else 127)
    if shape == "exponents":
        scales = scales.log2().ceil().exp2()
    values = weight / spread(scales, weight, *block)
    codes = (values.clamp(-448, 448) if dtype == E4M3 else values.round()).to(dtype)
    stands_for = codes.float() * spread(scales, weight, *block)
    parts = {"weight": codes, scale: scales}
    if shape == "exponents":
        parts[scale] = (scales.log2() + 127).byte()
    elif shape is not None:
        parts |= {scale: scales.reshape(shape), "input_scale": torch.tensor(0.1)}
    return by_part(name, **parts), stands_for


def gptq(name, weight, bits=4, width=32, symmetric=False, less=1, reordered=False):
    inputs, generator = weight.shape[1], torch.Generator().manual_seed(len(name))
    order = torch.randperm(inputs, generator=generator) if reordered else torch.arange(inputs)
    codes, scales, zeros, stands_for = integers(weight[:, order], bits, width, symmetric)
    place = order.argsort()
    parts = {"qweight": words(codes[:, place], bits).T, "qzeros": words(zeros.T - less, bits)}
    parts |= {"scales": scales.T, "g_idx": (place // width).int()}
    return by_part(name, **parts), stands_for[:, place]


def awq(name, weight, width=32):
    def pack(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, scales, zeros, stands_for = integers(weight, 4, width, False)
    return by_part(name, qweight=pack(codes), qzeros=pack(zeros), scales=scales.T), stands_for


def pack_quantized(name, weight, bits=4, width=32, reordered=False, packs_zeros=True):
    inputs, generator = weight.shape[1], torch.Generator().manual_seed(len(name))
    order = torch.randperm(inputs, generator=generator) if reordered else torch.arange(inputs)
    codes, scales, zeros, stands_for = integers(weight[:, order], bits, width, False)
    place = order.argsort()
    parts = {"weight_packed": words(codes[:, place], bits), "weight_scale": scales}
    parts["weight_shape"] = torch.tensor(weight.shape)
    signed = (zeros - 2 ** (bits - 1)).char()
    parts["weight_zero_point"] = words(zeros.T, bits).T if packs_zeros else signed
    if reordered:
        parts["weight_g_idx"] = (place // width).int()
    return by_part(name, **parts), stands_for[:, place]


def e2m1(weight, scale):
    size = (weight / scale).abs()
    codes = torch.bucketize(size, (E2M1[:7] + E2M1[1:8]) / 2) + 8 * (weight < 0)
    return words(codes, 4).view(torch.uint8), E2M1[codes] * scale


def nvfp4(name, weight):
    factor = weight.abs().max().clamp(min=1e-6) / (6 * 448)
    scales = (largest(weight.abs(), 1, 16) / 6 / factor).clamp(2**-9, 448).to(E4M3)
    codes, stands_for = e2m1(weight, spread(scales, weight, 1, 16) * factor)
    parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor}
    return by_part(name, **parts, input_scale=torch.tensor(0.1)), stands_for


def modelopt_int4(name, weight, width=32):
    scales = largest(weight.abs(), 1, width).clamp(min=1e-6) / 7
    scale = spread(scales, weight, 1, width)
    values = (weight / scale).round()
    codes = (values[0::2] % 16 + 16 * (values[1::2] % 16)).byte()
    return by_part(name, weight=codes, weight_scale=scales), values * scale


def smoothed(store, name, weight):
    """ModelOpt's AWQ, which leaves a scale on the inputs that come from no norm."""
    if not re.search(r"(o_proj|down_proj|w2)\.weight$", name):
        return store(name, weight)
    scale = torch.linspace(0.5, 2, weight.shape[1])
    tensors, stands_for = store(name, weight / scale)
    return tensors | by_part(name, pre_quant_scale=scale), stands_for * scale


def mxfp4(name, stack):
    """gpt-oss's experts, as transformers dequantizes them. Both weights are transposed."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight = stack.mT.flatten(0, 1)
    exponents = (largest(weight.abs(), 1, 32).clamp(min=1e-9) / 6).log2().ceil()
    codes, _ = e2m1(weight, spread(exponents.exp2(), weight, 1, 32))
    scales = (exponents + 127).byte().view(len(stack), stack.shape[2], -1)
    blocks = codes.view(*scales.shape, 16)
    stands_for = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, stands_for.cpu()


def method(name, **settings):
    return {"quant_method": name, **settings}


def compressed(inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return method("compressed-tensors", format="mixed-precision", config_groups={"0": group})


WHOLE = (1 << 20, 1 << 20)
BLOCKS = partial(eight_bits, scale="weight_scale_inv")
INT4 = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": False}
FORMATS = {
    "fp8-tensor": (method("fp8"), partial(eight_bits, block=WHOLE, shape=())),
    "fp8-rows": (method("fbgemm_fp8"), eight_bits),
    "fp8-blocks": (method("fp8", weight_block_size=[128, 128]), partial(BLOCKS, block=(128, 128))),
    "fp8-exponents": (
        method("fp8", weight_block_size=[64, 96], scale_fmt="ue8m0"),
        partial(BLOCKS, block=(64, 96), shape="exponents"),
    ),
    "int8": (method("w8a8_int8"), partial(eight_bits, dtype=torch.int8)),
    "awq": (method("awq", bits=4, group_size=32, version="GEMM"), awq),
    "gptq": (method("gptq", bits=4, group_size=32, sym=False), gptq),
    "gptq-symmetric": (
        method("gptq", bits=4, group_size=128),
        partial(gptq, width=128, symmetric=True),
    ),
    "gptq-v2-3": (
        method("gptq", bits=3, group_size=96, sym=False, checkpoint_format="gptq_v2"),
        partial(gptq, bits=3, width=96, less=0),
    ),
    "gptq-8-rows": (
        method("gptq", bits=8, group_size=-1, sym=False, desc_act=True),
        partial(gptq, bits=8, width=1 << 20),
    ),
    "gptq-reordered": (
        method("gptq", bits=4, group_size=32, sym=False, desc_act=True),
        partial(gptq, reordered=True),
    ),
    "auto-round": (
        method("auto-round", bits=2, group_size=32, packing_format="auto_round:auto_gptq"),
        partial(gptq, bits=2, symmetric=True),
    ),
    "compressed-int4": (compressed(**INT4), pack_quantized),
    "compressed-reordered": (
        compressed(**INT4, actorder="group"),
        partial(pack_quantized, reordered=True, packs_zeros=False),
    ),
    "compressed-fp8": (compressed({"type": "float"}, type="float", strategy="channel"), eight_bits),
    "modelopt-fp8": (
        method("modelopt", quant_algo="FP8"),
        partial(eight_bits, block=WHOLE, shape=()),
    ),
    "modelopt-nvfp4": (method("modelopt", quant_algo="NVFP4", group_size=16), nvfp4),
    "modelopt-int4-awq": (
        method("modelopt", quant_algo="W4A16_AWQ", group_size=32),
        partial(smoothed, modelopt_int4),
    ),
    "modelopt-nvfp4-awq": (method("modelopt", quant_algo="NVFP4_AWQ"), partial(smoothed, nvfp4)),
    "mxfp4": (method("mxfp4"), mxfp4),
}


def write_quantized(plain, directory, name, pattern=PROJECTIONS):
    """Copy the checkpoint `plain` twice, packed and dequantized, and return both directories."""
    settings, store = FORMATS[name]
    pattern = r"experts\.\w+_proj$" if name == "mxfp4" else pattern
    packed, unpacked = {}, {}
    for key, tensor in load_file(Path(plain, "model.safetensors")).items():
        is_packed = re.search(pattern, key)
        tensors, unpacked[key] = (
            store(key, tensor.float()) if is_packed else ({key: tensor}, tensor)
        )
        packed |= tensors
    paths = Path(directory, "packed"), Path(directory, "unpacked")
    for path, tensors in zip(paths, (packed, unpacked), strict=True):
        shutil.copytree(plain, path, ignore=shutil.ignore_patterns("*.safetensors"))
        copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(copies, path / "model.safetensors", {"format": "pt"})
    config = json.loads((paths[0] / "config.json").read_text())
    (paths[0] / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return tuple(map(str, paths))
