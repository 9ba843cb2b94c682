import modelopt.torch.quantization as mtq
import torch
from common import jobs, read, write, write_unpacked
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from transformers import AutoModelForCausalLM

BLOCKS = {"block_sizes": {-1: 16}}


def unpack(parts):
    codes, scale = parts["weight"], parts["weight_scale"]
    if codes.dtype == torch.uint8:
        packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        return packed.dequantize(scale=scale, double_scale=parts["weight_scale_2"], **BLOCKS)
    packed = FP8QTensor(codes.shape, torch.float32, codes)
    return packed.dequantize(scale=scale.reshape(-1, 1), block_sizes=None)


def round_trip(weight, recipe):
    if recipe == "fp8":
        packed, scale = FP8QTensor.quantize(weight)
        return packed.dequantize(scale=scale, block_sizes=None)
    if recipe == "mxfp4":
        packed, scale = MXFP4QTensor.quantize(weight, 32)
        return packed.dequantize(scale=scale, block_sizes={-1: 32})
    packed, scale, factor = NVFP4QTensor.quantize(weight, 16)
    return packed.dequantize(scale=scale, double_scale=factor, **BLOCKS)


for job in jobs():
    if recipe := job["options"].get("on_load"):
        plain = read(job["plain"])
        rounded = {n: round_trip(w, recipe) for n, w in plain.items() if n.endswith("proj.weight")}
        write(job["plain"], job["packed"], plain)
        write(job["plain"], job["unpacked"], plain | rounded)
        continue
    model = AutoModelForCausalLM.from_pretrained(job["plain"], dtype=torch.float32)
    tokens = torch.arange(256).view(4, -1)
    mtq.quantize(model, getattr(mtq, job["options"]["config"]), lambda m, t=tokens: m(t))
    export_hf_checkpoint(model, export_dir=job["packed"])
    write_unpacked(job, "weight_scale", unpack)
