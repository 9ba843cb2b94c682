"""A program that has ModelOpt calibrate a checkpoint for AWQ and export it. It takes a JSON job."""

import copy
import json
import os
import sys
import threading
from contextlib import suppress
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import fuse_prequant_to_linear
from modelopt.torch.quantization.nn.modules.tensor_quantizer import register_quant_backend
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

_CONFIGS = {
    "int4_awq": mtq.INT4_AWQ_CFG,
    "w4a8_awq": mtq.W4A8_AWQ_BETA_CFG,
    "nvfp4_awq": mtq.NVFP4_AWQ_LITE_CFG,
}
_TEXTS, _TOKENS, _TEXTS_AT_ONCE = 32, 256, 8


def calibrate(
    path: str, hub: dict[str, Any], overrides: dict[str, Any], recipe: str, output: str
) -> None:
    model = _load(path, hub, overrides)
    config, texts = _config(recipe, model), _write_texts(model)

    def read_texts(model: Any) -> None:
        for batch in torch.split(texts, _TEXTS_AT_ONCE):
            model.base_model(batch, use_cache=False)

    mtq.quantize(model, config, read_texts)
    # A scale that stays on a layer's inputs would keep it from being served packed.
    fuse_prequant_to_linear(model, fuse_grouped_heads=True, model_type=model.config.model_type)
    export_hf_checkpoint(model, export_dir=output, max_shard_size=sys.maxsize)
    if not os.path.isdir(path):  # ModelOpt copies the tokenizer only from a directory.
        with suppress(OSError, ValueError):  # There need not be one.
            AutoTokenizer.from_pretrained(path, **hub).save_pretrained(output)


def _load(path: str, hub: dict[str, Any], overrides: dict[str, Any]) -> Any:
    place = {"device_map": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
    config = AutoConfig.from_pretrained(path, **hub, **overrides)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        path, config=config, output_loading_info=True, **hub, **place
    )
    model, report = loaded
    # transformers would make up the one kind, and drop the other.
    if odd := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        sys.exit(f"These tensors are missing or left over: {', '.join(odd[:5])}.")
    return model


def _config(recipe: str, model: Any) -> dict[str, Any]:
    config: dict[str, Any] = copy.deepcopy(_CONFIGS[recipe])
    rules = {rule["quantizer_name"]: rule for rule in config["quant_cfg"]}
    weights = rules["*weight_quantizer"]["cfg"]
    if recipe == "nvfp4_awq":
        register_quant_backend("portable_nvfp4", _round_to_nvfp4)
        weights["backend"] = rules["*input_quantizer"]["cfg"]["backend"] = "portable_nvfp4"
    else:
        integers = weights[0] if isinstance(weights, list) else weights
        integers["block_sizes"][-1] = _group_size(model)
    return config


def _group_size(model: Any) -> int:
    """ModelOpt exports no ragged groups."""
    matrices = (w for name, w in model.named_parameters() if w.dim() > 1 and "conv" not in name)
    widths = {weight.shape[-1] for weight in matrices}
    for size in (128, 64, 32):
        if all(width % size == 0 for width in widths):
            return size
    sys.exit("The inputs of some layer are no multiple of 32.")


def _round_to_nvfp4(tensor: Tensor, quantizer: Any) -> Tensor:
    """By the code that exports. That which ModelOpt has for searching runs only on CUDA."""
    packed, scales, factor = NVFP4QTensor.quantize(tensor, 16)
    rounded: Tensor = packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    return rounded


def _write_texts(model: Any) -> Tensor:
    """The model's own continuations of random tokens, so that no data set is needed."""
    torch.manual_seed(0)
    starts = torch.randint(model.config.get_text_config().vocab_size, (_TEXTS, 1))
    if (first := model.generation_config.bos_token_id) is not None:
        starts = torch.cat([torch.full_like(starts, first), starts], dim=1)
    length = min(_TOKENS, getattr(model.config, "max_position_embeddings", _TOKENS))
    # In place of the checkpoint's own, so that no text ends early or is drawn greedily.
    sampling = {"do_sample": True, "top_k": 50, "max_length": length}
    own, model.generation_config = model.generation_config, GenerationConfig.from_dict(sampling)
    starts = starts.to(model.device)
    texts: Tensor = model.generate(starts, attention_mask=torch.ones_like(starts))
    model.generation_config = own
    return texts


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    calibrate(**json.loads(sys.argv[1]))
