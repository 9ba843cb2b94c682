"""Works on a tree of linear layers like the checkpoint's, since transformers stacks experts."""

from common import jobs, read, write
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    fake_quantize,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn
from torch.nn import functional


def tree_of(tensors):
    root = nn.Module()
    for name, tensor in tensors.items():
        if tensor.dim() == 2 and "embed" not in name:
            *path, last, _ = name.split(".")
            parent = root
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, nn.Module())
                parent = getattr(parent, step)
            parent.add_module(last, nn.Linear(*tensor.shape[::-1], bias=False))
            getattr(parent, last).weight.data = tensor.clone()
    return root


def observe(layer):
    """Sets the scales from the weight's extremes, and returns the weight as it will be rounded."""
    numbers, weight = layer.quantization_scheme.weights, layer.weight.data
    rows, inputs = weight.shape
    block = numbers.block_structure or (
        rows if numbers.strategy == "tensor" else 1,
        numbers.group_size if (numbers.group_size or 0) > 0 else inputs,
    )
    low, high = (
        sign * functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    factor = None
    if hasattr(layer, "weight_global_scale"):
        factor = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, numbers, global_scale=factor)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
    layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
    parameters = layer.weight_scale.data, layer.weight_zero_point.data
    return fake_quantize(weight, *parameters, numbers, global_scale=factor)


for job in jobs():
    plain = read(job["plain"])
    tree = tree_of(plain)
    apply_quantization_config(tree, QuantizationConfig(**job["options"]))
    rounded = {
        f"{name}.weight": observe(layer)
        for name, layer in tree.named_modules()
        if hasattr(layer, "quantization_scheme")
    }
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    others = {name: tensor for name, tensor in plain.items() if name not in rounded}
    write(job["plain"], job["packed"], others | tree.state_dict())
    compressor.update_config(job["packed"])
    write(job["plain"], job["unpacked"], plain | rounded)
