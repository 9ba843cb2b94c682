"""Checkpoints from the formats' own packers, against transformers on their dequantized weights."""

import functools
import json
from pathlib import Path

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import small_engine
from tests.support.outside_tools import run_tool, tool
from tests.support.quantized import MODELS, assert_serves_packed

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


def rounded(layout, bits=4, sym=False, group_size=32, **more):
    return {"format": layout, "bits": bits, "sym": sym, "group_size": group_size, **more}


def preset(name, ignore=("lm_head", "re:.*gate$")):
    return {"config_groups": {name: ["Linear"]}, "ignore": list(ignore)}


def groups(**weights):
    config = {key: {"targets": [f"re:.*{key}.*"], "weights": w} for key, w in weights.items()}
    return {"config_groups": config}


def ints(bits, size, symmetric=False):
    strategy = "group" if size > 0 else "channel"
    return {"num_bits": bits, "group_size": size, "symmetric": symmetric, "strategy": strategy}


OVERRIDES = {"q_proj": {"bits": 2}, "down_proj": {"group_size": 64}, "v_proj": {"bits": 16}}
PRESETS = [
    *("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8"),
    *("FP8", "FP8_DYNAMIC", "NVFP4", "MXFP4", "MXFP8"),
]
CASES = {
    "auto_round": {
        "awq": ("llama", rounded("auto_awq")),
        "awq-symmetric": ("qwen2", rounded("auto_awq", sym=True)),
        "awq-experts": ("qwen3_moe", rounded("auto_awq")),
        "gptq": ("qwen2", rounded("auto_gptq")),
        "gptq-symmetric": ("llama", rounded("auto_gptq", sym=True, group_size=128)),
        "gptq-2": ("llama", rounded("auto_gptq", bits=2, sym=True)),
        "gptq-3": ("llama", rounded("auto_gptq", bits=3)),
        "gptq-8": ("llama", rounded("auto_gptq", bits=8, sym=True)),
        "gptq-rows": ("llama", rounded("auto_gptq", group_size=-1)),
        "gptq-reordered": ("llama", rounded("auto_gptq", desc_act=True)),
        "gptq-overrides": ("llama", rounded("auto_gptq", layer_config=OVERRIDES)),
        "gptq-experts": ("qwen3_moe", rounded("auto_gptq")),
        "own-awq": ("llama", rounded("auto_round")),
        "own-gptq": ("llama", rounded("auto_round", sym=True, quant_lm_head=True)),
        "own-second-version": ("llama", rounded("auto_round:gptqmodel")),
        "own-overrides": ("llama", rounded("auto_round", bits=3, layer_config=OVERRIDES)),
    },
    "compressed_tensors": {
        **{name: ("llama", preset(name)) for name in PRESETS},
        "FP8_BLOCK": ("deepseek_v3", preset("FP8_BLOCK")),
        "experts-and-router": ("qwen3_moe", preset("W4A16_ASYM", ignore=["lm_head"])),
        "experts-and-head": ("mixtral", preset("NVFP4A16", ignore=[])),
        "groups": (
            "llama",
            groups(
                q_proj=ints(8, -1),
                k_proj=ints(3, 32),
                v_proj=ints(6, 64, symmetric=True),
                o_proj={"num_bits": 8, "type": "float", "strategy": "channel"},
                mlp=ints(4, 64),
            ),
        ),
    },
    "modelopt": {
        "fp8": ("llama", {"config": "FP8_DEFAULT_CFG"}),
        "fp8-rows": ("llama", {"config": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
        "fp8-experts": ("qwen3_moe", {"config": "FP8_DEFAULT_CFG"}),
        "nvfp4": ("qwen2", {"config": "NVFP4_DEFAULT_CFG"}),
        "nvfp4-experts": ("qwen3_moe", {"config": "NVFP4_DEFAULT_CFG"}),
        "int4-awq": ("llama", {"config": "INT4_AWQ_CFG", "simulated": True}),
        "int4-awq-experts": ("qwen3_moe", {"config": "INT4_AWQ_CFG", "simulated": True}),
        "w4a8-awq": ("qwen2", {"config": "W4A8_AWQ_BETA_CFG", "simulated": True}),
        "nvfp4-awq": ("llama", {"config": "NVFP4_AWQ_LITE_CFG", "simulated": True}),
        "fp8-on-load": ("qwen3_moe", {"on_load": "fp8"}),
        "nvfp4-on-load": ("qwen3_moe", {"on_load": "nvfp4"}),
        "mxfp4-on-load": ("qwen3_moe", {"on_load": "mxfp4"}),
    },
}
ON_LOAD = {
    "fp8": {"modelopt_quant": "fp8"},
    "nvfp4": {"modelopt_quant": "nvfp4"},
    "mxfp4": {"quantization": "mxfp4"},
}


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """A packer's finished jobs. They share one process, since it is slow to start."""
    packer = request.param
    root = tmp_path_factory.mktemp(packer)
    plain = functools.cache(lambda name: write_checkpoint(root / name, name, **MODELS[name]))
    jobs = {
        case: {"plain": plain(model), "options": options}
        | {kind: str(root / f"{case}-{kind}") for kind in ("packed", "unpacked")}
        for case, (model, options) in CASES[packer].items()
    }
    python = tool("modelopt" if packer == "modelopt" else "auto_round") / "python"
    script = Path(__file__).parent / "packers" / f"with_{packer}.py"
    run_tool(python, script, json.dumps(list(jobs.values())), cwd=root)
    return jobs


@pytest.mark.parametrize(
    ("jobs", "case"),
    [(packer, case) for packer in CASES for case in CASES[packer]],
    indirect=["jobs"],
    scope="module",
)
def test_matches_the_packers_own_weights(jobs, case):
    job = jobs[case]
    options = {"dtype": "float32", **ON_LOAD.get(job["options"].get("on_load"), {})}
    with small_engine(job["packed"], skip_tokenizer_init=True, **options) as engine:
        assert_serves_packed(engine, job["unpacked"])
