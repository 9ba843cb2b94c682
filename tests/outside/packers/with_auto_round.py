import json
import shutil
from functools import partial
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from common import jobs, read, write_unpacked
from safetensors.torch import save_file


def unpack_gptq(parts, module):
    (groups, rows), words = parts["scales"].shape, len(parts["qweight"])
    bits = parts["qzeros"].shape[1] * 32 // rows
    inputs = words * 32 // bits
    size = inputs // groups
    layer = module.QuantLinear(bits, size, inputs, 32, False, g_idx="g_idx" in parts).float()
    slices = []
    for at in range(0, rows, 32):  # With g_idx, the layer fails on more rows than inputs.
        own = {name: parts[name][:, at : at + 32] for name in ("qweight", "scales")}
        own["qzeros"] = parts["qzeros"][:, at // 32 * bits : (at // 32 + 1) * bits]
        layer.load_state_dict(parts | own)
        slices.append(layer(torch.eye(inputs)).T)
    return torch.cat(slices)


def unpack_awq(parts):
    size = len(parts["qweight"]) // len(parts["scales"])
    return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, size).T


def shuffle_groups(directory):
    """AutoRound never reorders, but its layers can read what has been."""
    tensors = read(directory)
    for name in [name for name in tensors if name.endswith("g_idx")]:
        tensors[name] = tensors[name][torch.randperm(len(tensors[name]))]
    for file in directory.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"]["desc_act"] = True
    (directory / "config.json").write_text(json.dumps(config))


for job in jobs():
    torch.manual_seed(0)
    options, packed = job["options"], Path(job["packed"])
    layout, shuffles = options.pop("format"), options.pop("desc_act", False)
    options |= {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "amp": False}
    packer = AutoRound(job["plain"], **options)
    packer.quantize_and_save(f"{packed}-saved", format=layout)
    [config] = Path(f"{packed}-saved").rglob("config.json")
    shutil.move(config.parent, packed)
    if shuffles:
        shuffle_groups(packed)
    settings = json.loads((packed / "config.json").read_text())["quantization_config"]
    layout = settings.get("packing_format", layout)
    if "awq" in layout:
        write_unpacked(job, "qweight", unpack_awq)
    else:
        module = qlinear_torch_zp if layout.endswith("auto_gptq") else qlinear_torch
        write_unpacked(job, "qweight", partial(unpack_gptq, module=module))
