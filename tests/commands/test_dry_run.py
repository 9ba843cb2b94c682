import subprocess
import sys
from importlib.util import find_spec

import pytest

from graftwork import Engine
from graftwork.api import ConfigurationError
from graftwork.cli import main
from tests.support.adapters import Tuned
from tests.support.reference import Reference
from tests.support.variants import ALL, HYBRIDS, write_variant

NGRAM = {"speculative_algorithm": "NGRAM"}
RESCALED = '{"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}}'
DETERMINISTIC = {"enable_deterministic_inference": True}


def dry_run(model, options):
    flags = []
    for name, value in options.items():
        flags += [f"--{name.replace('_', '-')}", *(value if type(value) is list else [str(value)])]
    return main(["serve", "--model", model, "--device=cpu", "--port=0", "--dry-run", *flags])


@pytest.mark.parametrize("command", ["bench", "chat"])
def test_a_served_name_is_not_taken_for_a_checkpoint(command, tmp_path, capsys):
    flags = [command, "--model", str(tmp_path / "served"), "--dry-run"]
    assert main([*flags, "--url", "http://127.0.0.1:1"]) == 0
    assert main(flags) != 0
    assert "served" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": True, "is_embedding": True}, "takes no LoRA adapters"),
        ({"enable_lora": True, "max_loaded_loras": 1}, "at least max_loras_per_batch"),
        ({"model_impl": "transformers", "is_embedding": True}, "with is_embedding"),
        ({"model_impl": "transformers", "quantization": "fp8"}, "Use plain weights"),
        (DETERMINISTIC | {"is_embedding": True}, "Pooling isn't deterministic"),
        ({"moe_runner_backend": "nope"}, "no kernel backend named 'nope'"),
        ({"speculative_algorithm": "EAGLE"}, "needs speculative_draft_model_path"),
        (
            {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "/no/draft"},
            "no directory /no/draft",
        ),
        (NGRAM | {"is_embedding": True}, "generates nothing"),
        (NGRAM | {"speculative_ngram_min_match_window_size": 20}, "which is above"),
        ({"enable_hierarchical_cache": True, "disable_radix_cache": True}, "disable_radix_cache"),
        ({"disaggregation_mode": "prefill", "is_embedding": True}, "embeds or classifies"),
        ({"preferred_sampling_params": '{"stop_token_ids": [9999]}'}, "must hold token ids"),
        ({"quantization": "awq"}, "has no quantization_config"),
        ({"modelopt_quant": "int3"}, "must be one of: fp8, nvfp4, int4_awq"),
        ({"modelopt_quant": "int4_awq"}, "needs calibration"),
        ({"json_model_override_args": '{"rope_scaling": {"rope_type": "nope"}}'}, "'nope'"),
        ({"json_model_override_args": RESCALED, "enable_lora": True}, "no LoRA adapter fits"),
        ({"load_format": "pt"}, "load_format"),
        ({"lora_paths": ["a=/no/adapter"]}, "no such directory"),
        ({"lora_paths": ["{bad"]}, "Each of lora_paths must be"),
        ({"enable_lora": True, "lora_target_modules": ["nope"]}, "names nope"),
        ({"enable_hicache": True, "hicache_storage_backend": "nope"}, "no page storage named"),
        (
            {"grammar_backend": "llguidance", "constrained_json_whitespace_pattern": "("},
            "doesn't compile",
        ),
    ],
)
def test_a_dry_run_refuses_what_a_start_does(tiny_llama, capsys, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Engine(model_path=tiny_llama, device="cpu", in_process=True, **options)
    assert dry_run(tiny_llama, options) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_a_dry_run_refuses_a_backend_that_needs_a_gpu(tiny_llama, monkeypatch):
    """In a process of its own, since other tests turn on Triton's interpreter."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    script = "import sys, graftwork.cli as cli; [cli.main(line.split()) for line in sys.argv[1:]]"
    line = f"serve --model {tiny_llama} --device cpu --port 0 --dry-run --enable-lora"
    lines = [f"{line} --{k}-backend triton" for k in ("attention", "sampling", "kernel", "lora")]
    ended = subprocess.run([sys.executable, "-c", script, *lines], capture_output=True, text=True)
    assert (ended.stdout, ended.stderr.count("need a GPU")) == ("", len(lines)), ended.stderr


def test_a_dry_run_needs_only_the_plugins_that_a_start_does(tiny_llama, capsys):
    absent = {"disable_plugins": ["graftwork-distributed-zmq", "graftwork-telemetry-profiler"]}
    assert dry_run(tiny_llama, absent) == 0
    assert dry_run(tiny_llama, absent | {"disaggregation_mode": "decode"}) == 2
    assert "graftwork-distributed-zmq" in capsys.readouterr().err


def test_a_dry_run_reports_plugins_problems_together(tiny_llama, capsys):
    options = {"lora_paths": ["{bad"], "speculative_algorithm": "EAGLE", "enable_hicache": True}
    assert dry_run(tiny_llama, options | {"hicache_storage_backend": "nope"}) == 2
    report = capsys.readouterr().err
    for cause in ("Each of lora_paths", "speculative_draft_model_path", "no page storage"):
        assert cause in report


@pytest.mark.full
@pytest.mark.parametrize("layout", [{}, {"tp_size": 2}, {"pp_size": 2}], ids=["whole", "tp", "pp"])
def test_a_dry_run_checks_an_adapter_against_the_model(tiny_llama, tmp_path, capsys, layout):
    tuned = Tuned(Reference(tiny_llama), tmp_path, r=4, target_modules=["q_proj"])
    options = layout | {"lora_paths": [str(tuned.path)]}
    assert dry_run(tiny_llama, options | {"lora_target_modules": ["q_proj", "embed_tokens"]}) == 0
    assert dry_run(tiny_llama, options | {"max_lora_rank": 2}) == 2
    assert "Raise max_lora_rank" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tp_size": 8}, "too few for tp_size=8"),
        ({"pp_size": 3}, "too few for pp_size=3"),
        ({"tp_size": 2, "ep_size": 2}, "has no experts"),
    ],
)
def test_a_dry_run_finds_a_layout_that_the_model_cannot_take(tiny_llama, capsys, options, cause):
    assert dry_run(tiny_llama, options) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize("name", ALL)
def test_a_dry_run_passes_every_architecture(tmp_path, caplog, name):
    model = write_variant(tmp_path, name)
    for options in ({"tp_size": 1 if name in HYBRIDS else 2}, {"quantization": "fp8"}):
        assert dry_run(model, options) == 0
    assert not [record for record in caplog.records if record.exc_info]
