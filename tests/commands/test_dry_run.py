import pytest

from graftwork import Engine
from graftwork.api import ConfigurationError
from graftwork.cli import main
from tests.support.variants import ALL, HYBRIDS, write_variant

NGRAM = {"speculative_algorithm": "NGRAM"}
DETERMINISTIC = {"enable_deterministic_inference": True}


def dry_run(model, options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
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
        ({"modelopt_quant": "int4_awq"}, "must be fp8 or nvfp4"),
        ({"json_model_override_args": '{"rope_scaling": {"rope_type": "nope"}}'}, "'nope'"),
        ({"load_format": "pt"}, "load_format"),
    ],
)
def test_a_dry_run_refuses_what_a_start_does(tiny_llama, capsys, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Engine(model_path=tiny_llama, device="cpu", in_process=True, **options)
    assert dry_run(tiny_llama, options) == 2
    assert cause in capsys.readouterr().err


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
