"""ModelOpt's AWQ recipes on plain checkpoints, calibrated by the real library."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from graftwork.api import ConfigurationError
from graftwork_hardware_host.directories import user_cache
from tests.support.checkpoints import edit_weights, write_checkpoint
from tests.support.engines import plain_request, small_engine
from tests.support.loading import shard
from tests.support.outside_tools import run_tool, tool
from tests.support.quantized import MODELS, assert_serves_packed

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

NORM = "model.layers.0.input_layernorm.weight"


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    """Lends the tool's libraries to this process and its children."""
    [libraries] = map(str, tool("modelopt").parent.glob("lib/*/site-packages"))
    monkeypatch.setattr(sys, "path", [*sys.path, libraries])
    monkeypatch.setenv("PYTHONPATH", libraries, prepend=":")
    kept = tmp_path / "cache" / "graftwork"
    for directory in (kept, kernels := user_cache() / "native"):
        directory.mkdir(parents=True, exist_ok=True)
    (kept / "native").symlink_to(kernels)  # Or they would be compiled anew.
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept.parent))
    return kept / "modelopt"


def start(path, recipe="int4_awq", **options):
    return small_engine(path, skip_tokenizer_init=True, modelopt_quant=recipe, **options)


def dequantize(plain, export, directory):
    job = {"plain": plain, "packed": str(export), "unpacked": str(directory), "options": None}
    script = Path(__file__).parent / "packers" / "with_modelopt.py"
    run_tool(tool("modelopt") / "python", script, json.dumps([job]), cwd=directory.parent)
    return directory


@pytest.mark.parametrize(
    ("recipe", "model", "sizes", "algorithm"),
    [
        ("int4_awq", "qwen3_moe", {"moe_intermediate_size": 96}, "W4A16_AWQ"),
        ("w4a8_awq", "llama", {"tie_word_embeddings": True}, "W4A8_AWQ"),
        ("nvfp4_awq", "qwen2", {}, "NVFP4_AWQ"),
    ],
)
def test_a_recipe_serves_what_modelopt_calibrated(cache, tmp_path, recipe, model, sizes, algorithm):
    plain = write_checkpoint(tmp_path / "plain", model, **MODELS[model] | sizes)
    with start(plain, recipe) as engine:
        [export] = cache.glob(f"{recipe}/*/")
        assert_serves_packed(engine, dequantize(plain, export, tmp_path / "unpacked"))
    assert algorithm in (export / "hf_quant_config.json").read_text()
    assert "top_k" not in (export / "generation_config.json").read_text()
    # Plain rounding would leave a norm alone, whereas AWQ moves its scales there.
    before, after = (load_file(Path(path, "model.safetensors")) for path in (plain, export))
    assert not torch.allclose(before[NORM], after[NORM], rtol=0.05)


def test_one_calibration_serves_until_the_weights_change(cache, tmp_path, monkeypatch):
    plain = write_checkpoint(tmp_path / "plain", "llama", **MODELS["llama"])
    with start(plain, tp_size=2, in_process=False) as engine:
        expected = plain_request(engine)
    [export] = cache.glob("*/*/")

    monkeypatch.delenv("PYTHONPATH")  # No child can calibrate from here on.
    copied = shutil.copytree(plain, tmp_path / "copied")
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
        with start(copied, cache_dir=cache.parent) as engine:
            assert plain_request(engine) == expected
            assert engine.update_weights_from_disk(plain)[0]
            assert plain_request(engine) == expected
    saved = shard(plain, tmp_path / "state", "--modelopt-quant=int4_awq", "--kernel-backend=torch")
    for path, recipe in ((saved, None), (export, None), (export, "int4_awq")):
        with start(path, recipe) as engine:
            assert plain_request(engine) == expected

    edit_weights(copied, lambda weights: weights | {NORM: weights[NORM] + 1})
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(copied)}
    with start(plain, **draft) as engine:  # The recipe is not the draft's.
        assert plain_request(engine) == expected
    with pytest.raises(ConfigurationError, match=r"failed to calibrate.*No module named"):
        start(copied)

    (export / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ConfigurationError, match=f"{export.name}.*Remove its directory"):
        start(plain)


def test_a_failure_is_explained_and_not_kept(cache, tmp_path):
    plain = write_checkpoint(tmp_path / "plain", "llama", **MODELS["llama"])
    edit_weights(plain, lambda weights: {k: v for k, v in weights.items() if k != NORM})
    with pytest.raises(ConfigurationError, match=f"failed to calibrate.*missing.*{NORM}"):
        start(plain)
    assert not list(cache.glob("*/*/"))


def test_adapters_are_refused_before_any_calibration(cache, tmp_path):
    plain = write_checkpoint(tmp_path / "plain", "llama", **MODELS["llama"])
    with pytest.raises(ConfigurationError, match="no LoRA adapter fits"):
        start(plain, enable_lora=True)
    assert not cache.exists()


def test_weights_that_change_during_calibration_leave_no_export(cache, tmp_path, monkeypatch):
    plain = write_checkpoint(tmp_path / "plain", "llama", **MODELS["llama"])
    begin = subprocess.Popen

    def edit_and_begin(command, *arguments, **options):
        if "graftwork_quantization_standard.calibration" in command:
            edit_weights(plain, lambda weights: weights | {NORM: weights[NORM] + 1})
        return begin(command, *arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", edit_and_begin)
    with pytest.raises(ConfigurationError, match="changed while it was read"):
        start(plain)
    assert not list(cache.glob("*/*/"))
