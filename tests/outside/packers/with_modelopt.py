import copy

import modelopt.torch.quantization as mtq
import torch
from common import jobs, read, write, write_unpacked
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
from modelopt.torch.quantization.nn.modules.tensor_quantizer import register_quant_backend
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from transformers import AutoModelForCausalLM

BLOCKS = {"block_sizes": {-1: 16}}


def unpack(parts):
    return unpack_codes(parts) * parts.get("pre_quant_scale", 1)


def unpack_codes(parts):
    codes, scale = parts["weight"], parts["weight_scale"]
    if codes.dtype == torch.uint8 and scale.dtype != torch.float8_e4m3fn:
        # ModelOpt can't read these back, so its simulated model is the check on this.
        values = torch.empty(len(scale), codes.shape[1])
        values[0::2], values[1::2] = codes % 16, codes // 16
        values[values > 7] -= 16
        return values * scale.repeat_interleave(codes.shape[1] // scale.shape[1], dim=1)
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


def config_named(name):
    config = copy.deepcopy(getattr(mtq, name))
    if name == "NVFP4_AWQ_LITE_CFG":  # Its own simulation of NVFP4 needs CUDA.
        for rule in config["quant_cfg"]:
            if "cfg" in rule:
                rule["cfg"]["backend"] = "on_cpu"
    return config


def simulate_nvfp4(tensor, quantizer):
    factor = None if quantizer.amax is None else quantizer.amax / (6 * 448)
    packed, scale, factor = NVFP4QTensor.quantize(tensor, 16, None, factor)
    return packed.dequantize(scale=scale, double_scale=factor, **BLOCKS)


def simulate(model, tokens):
    """The logits with four-bit weights, as they will be exported, and unrounded inputs."""
    with torch.no_grad():
        requantize_resmooth_fused_llm_layers(model)
        twin = copy.deepcopy(model)
        for name, module in twin.named_modules():
            if name.endswith("input_quantizer"):
                module.disable()
            elif type(module).__name__ == "SequentialQuantizer":
                module[1].disable()
        return twin(tokens).logits


register_quant_backend("on_cpu", simulate_nvfp4)
for job in jobs():
    if not job["options"]:  # It has been packed.
        write_unpacked(job, "weight_scale", unpack)
        continue
    if recipe := job["options"].get("on_load"):
        plain = read(job["plain"])
        rounded = {n: round_trip(w, recipe) for n, w in plain.items() if n.endswith("proj.weight")}
        write(job["plain"], job["packed"], plain)
        write(job["plain"], job["unpacked"], plain | rounded)
        continue
    model = AutoModelForCausalLM.from_pretrained(job["plain"], dtype=torch.float32)
    tokens = torch.arange(256).view(4, -1)
    mtq.quantize(model, config_named(job["options"]["config"]), lambda m, t=tokens: m(t))
    simulated = simulate(model, tokens) if job["options"].get("simulated") else None
    export_hf_checkpoint(model, export_dir=job["packed"])
    write_unpacked(job, "weight_scale", unpack)
    if simulated is not None:
        logits = AutoModelForCausalLM.from_pretrained(job["unpacked"])(tokens).logits
        torch.testing.assert_close(logits, simulated, atol=1e-3, rtol=0)
