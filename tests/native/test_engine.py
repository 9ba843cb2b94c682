"""How an engine comes by the native kernels, and does without them."""

from unittest.mock import Mock

import pytest
from torch.nn import functional

from graftwork import Engine
from graftwork.api import ConfigurationError
from graftwork_kernels_native import compiler, library, projection
from graftwork_kernels_native.library import Library
from tests.support.parity import branching_prompts, check_greedy, open_engine
from tests.support.reference import Reference

CHOICES = "kernel_backend", "prefill_attention_backend", "decode_attention_backend"


def chosen(engine):
    info = engine.get_server_info()
    return [info[option] for option in (*CHOICES, "sampling_backend")]


def test_a_decode_step_is_one_native_call_and_its_draw_another(tiny_llama, monkeypatch):
    counts, run = [], Library.run
    monkeypatch.setattr(Library, "run", lambda *given: counts.append(given[2]) or run(*given))
    with open_engine(tiny_llama, "cpu") as (engine, _):
        assert chosen(engine) == ["native"] * 4
        parameters = {"max_new_tokens": 8, "ignore_eos": True}
        engine.generate(input_ids=[1, 2, 3], sampling_params=parameters)
    assert counts[-6:] == [max(counts), 1] * 3
    assert max(counts) > 10


@pytest.mark.parametrize("program", ["no-such-compiler", "false"])
def test_without_a_compiler_it_works_and_says_so(tiny_llama, monkeypatch, caplog, program):
    monkeypatch.setenv("CC", program)
    with open_engine(tiny_llama, "cpu") as (engine, _):
        assert chosen(engine) == ["torch", "torch_native", "torch_native", "torch"]
        check_greedy(engine, Reference(tiny_llama), branching_prompts(), 4)
    assert "no working C compiler was found. Install gcc or clang" in caplog.text


def test_intel_amx_names_the_native_attention(tiny_llama):
    with open_engine(tiny_llama, "cpu", attention_backend="intel_amx") as (engine, _):
        assert chosen(engine) == ["native"] * 4


def test_float16_is_left_to_torch(tiny_llama, caplog):
    with open_engine(tiny_llama, "cpu", dtype="float16") as (engine, _):
        check_greedy(engine, Reference(tiny_llama), [[1, 2, 3]], 3, tolerance=0.1)
    assert "take only bfloat16 and float32" in caplog.text


def test_an_absent_instruction_set_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr(compiler, "instruction_sets", lambda: ["portable"])
    with pytest.raises(ConfigurationError, match=r"lacks cpu_instructions=avx2. .*: portable"):
        Engine(model_path=tiny_llama, in_process=True, device="cpu", cpu_instructions="avx2")


def test_a_failed_build_names_the_ways_out(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "FLAGS", ["--no-such-flag"])
    with pytest.raises(ConfigurationError, match=r"(?s)CC.*disable_plugins.*no-such-flag"):
        compiler.build("portable", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_it_is_compiled_once_and_even_with_nowhere_to_keep_it(tmp_path, caplog):
    file = compiler.build("portable", tmp_path / "a b")
    built = file.stat().st_mtime_ns
    assert compiler.build("portable", tmp_path / "a b").stat().st_mtime_ns == built
    assert library._load("portable", file)  # A file, where a directory should be.
    assert "can't be kept for next time" in caplog.text


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_large_products_may_go_to_onednn(tiny_llama, monkeypatch, quantization):
    """As they do with AMX, also in recorded steps."""
    prompts, parameters = [[n, 1] for n in range(5)], {"max_new_tokens": 4, "temperature": 0}

    def logprobs():
        with open_engine(tiny_llama, "cpu", quantization=quantization) as (engine, _):
            results = engine.generate(None, parameters, prompts, return_logprob=True)
        return [entry[0] for r in results for entry in r["meta_info"]["output_token_logprobs"]]

    ours, linear = logprobs(), Mock(wraps=functional.linear)
    monkeypatch.setattr(projection, "_tokens_for_torch", lambda *_: 2)
    monkeypatch.setattr(functional, "linear", linear)
    assert logprobs() == pytest.approx(ours, abs=1e-3)
    assert linear.called
