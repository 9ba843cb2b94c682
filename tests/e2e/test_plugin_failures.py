"""A provider that raises or returns nonsense is named, and harms as little as it can."""

import re
import sys
from functools import partial
from types import FunctionType

import pytest
import torch

from graftwork.api import (
    DraftQuota,
    EngineError,
    PrefixMatch,
    Provider,
    RequestError,
    TextDelta,
    TextStream,
    hookimpl,
)
from graftwork.cli import main
from graftwork.registry.kinds import KINDS
from graftwork_telemetry_profiler.profiler import TorchProfiler
from tests.support.adapters import MIXED, Tuned
from tests.support.engines import (
    ENDLESS,
    GREEDY,
    PROMPT,
    ROOMY,
    assert_at_rest,
    plain_request,
    small_engine,
    state,
    wait_until,
)
from tests.support.faulty import Canned, Faulty, gives, raises
from tests.support.pacing import pause_after
from tests.support.reference import Reference
from tests.support.servers import serve_here
from tests.support.site import offering
from tests.support.vision import picture, write_vision_model

full = pytest.mark.full


def case(*values, quick=False):
    name = "-".join(value for value in values if isinstance(value, str))
    return pytest.param(*values, id=name, marks=() if quick else full)


def start(path, faulty, **options):
    # With the native kernels steps are replayed, so no fault could be put into one.
    return small_engine(path, **{"kernel_backend": "torch"} | faulty.keywords | options)


@pytest.mark.parametrize("fault", [raises, gives(None)], ids=["raises", "none"])
@pytest.mark.parametrize(
    ("kind", "real", "options"),
    [
        case("platform", "cpu", {}, quick=True),
        case("attention", "torch_native", {}),
        case("kernels", "torch", {}),
        case("sampler", "torch", {}),
        case("proposer", "NGRAM", {}),
        case("policy", "fcfs", {}),
        case("cache", "radix", {}),
        case(
            "storage",
            "file",
            {"enable_hierarchical_cache": True, "hicache_storage_backend": "faulty"},
        ),
        case("transfer", "fake", {"disaggregation_mode": "decode"}),
        case("loader", "safetensors", {}),
        case("model", "llama", {}),
        case("pooler", "standard", {"is_embedding": True}),
        case("quantization", "fp8", {}),
        case("lora", "torch", {"enable_lora": True}),
        case("tokenizer", "huggingface", {}),
        case("detokenizer", "incremental", {}),
        case("tool_parser", "qwen", {}),
        case("reasoning_parser", "qwen3", {}),
    ],
)
def test_a_constructor_is_named(tiny_llama, kind, real, options, fault):
    faulty = Faulty(kind, real, fault=fault)
    with pytest.raises(EngineError, match=f"^Building {faulty.name} failed with"):
        start(tiny_llama, faulty, **options)


@pytest.mark.parametrize("fault", [raises, gives(7)], ids=["raises", "nonsense"])
@pytest.mark.parametrize(
    ("kind", "real", "method", "options"),
    [
        case("loader", "safetensors", "config", {}),
        case("loader", "safetensors", "weights", {}),
        case("quantization", "fp8", "recipe", {}),
        case("tokenizer", "huggingface", "vocabulary", {}),
        case("model", "llama", "forward", {"kernel_backend": "auto"}),
    ],
)
def test_a_failure_during_start_up_is_named(tiny_llama, kind, real, method, options, fault):
    faulty = Faulty(kind, real, method, fault)
    with pytest.raises(EngineError, match=faulty.name), start(tiny_llama, faulty, **options) as e:
        plain_request(e)


@full
def test_a_record_whose_handles_raises_is_passed_over(tiny_llama, caplog):
    class Picky:
        @hookimpl
        def graftwork_loaders(self):
            yield Provider("picky", raises, handles=raises)

    with small_engine(tiny_llama, plugins=[Picky()]) as engine:
        assert_at_rest(engine)
    assert re.search("loader 'picky' .* ZeroDivisionError", caplog.text)


class Stream(TextStream):
    def __init__(self, push):
        self._push = push

    def push(self, token_ids, *, final=False):
        return self._push()


BAD_STREAMS = [gives(Stream(push)) for push in (raises, gives(None), gives(TextDelta(b"a", 1)))]
REPETITIVE = {
    "input_ids": [5, 6] * 8,
    "prompt": None,
    "sampling_params": GREEDY | {"logit_bias": {5: 100}},
}
SHAPED = {"sampling_params": GREEDY | {"regex": "a+"}}


@pytest.mark.parametrize(
    ("kind", "real", "method", "nonsense", "call"),
    [
        case("attention", "torch_native", "attend", [], {}),
        case("attention", "torch_native", "prepare", [], {}),
        case("kernels", "torch", "linear", [gives(None)], {}),
        case("model", "llama", "forward", [gives(None)], {}),
        case("sampler", "torch", "sample", [gives(None), gives([1])], {}, quick=True),
        case("proposer", "NGRAM", "propose", [gives(None)], REPETITIVE),
        case("policy", "fcfs", "add", [], {}),
        case("policy", "fcfs", "remove", [], {}),
        case("policy", "fcfs", "candidates", [gives(None), gives(["id"])], {}),
        case("policy", "fcfs", "limit_grant", [gives(None)], {}),
        case("policy", "fcfs", "served", [], {}),
        case("tokenizer", "huggingface", "encode", [gives(None), gives([])], {}),
        case("detokenizer", "incremental", "open", [gives(None), *BAD_STREAMS], {}),
        case("grammar", "llguidance", "load", [gives(None), gives(raises)], SHAPED),
    ],
)
def test_a_failure_while_serving_is_named_and_survived(
    tiny_llama, kind, real, method, nonsense, call
):
    faulty = Faulty(kind, real, method)
    with start(tiny_llama, faulty) as engine:
        expected = plain_request(engine)
        for index, fault in enumerate([raises, *nonsense]):
            faulty.fault = fault
            named = f"ZeroDivisionError in {faulty.name}.*: oops" if index == 0 else faulty.name
            with pytest.raises(EngineError, match=named):
                engine.generate(**{"prompt": "Hi", "sampling_params": GREEDY} | call)
            faulty.fault = None
            assert plain_request(engine) == expected
            assert_at_rest(engine)


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        case("choose", gives(DraftQuota(length=99, num_requests=1)), quick=True),
        case("choose", gives(None)),
        case("choose", raises),
        case("observe", raises),
    ],
)
def test_a_draft_policy_is_named_once_and_ends_no_request(tiny_llama, caplog, method, fault):
    faulty, call = Faulty("draft_policy", "fixed", method), REPETITIVE
    with start(tiny_llama, faulty, speculative_algorithm="NGRAM") as engine:
        expected = engine.generate(**call)
        assert expected["meta_info"]["spec_verify_ct"]
        faulty.fault = fault
        for _ in range(2):
            assert engine.generate(**call)["output_ids"] == expected["output_ids"]
        assert_at_rest(engine)
    assert len(re.findall(f"Drafting has stopped, after .*{faulty.name}", caplog.text)) == 1


@pytest.mark.parametrize("method", [case("fold", quick=True), case("finish")])
def test_a_pooler_is_named_and_survived(tiny_llama, method):
    faulty = Faulty("pooler", "standard", method)
    with start(tiny_llama, faulty, is_embedding=True) as engine:
        expected = engine.encode("Hi")["embedding"]
        for fault in (raises, gives(None), gives(torch.zeros(1, 3))):
            faulty.fault = fault
            with pytest.raises(EngineError, match=faulty.name):
                engine.encode("Hi")
            faulty.fault = None
            assert engine.encode("Hi")["embedding"] == expected


@pytest.mark.parametrize("method", [case("start", quick=True), case("stop")])
def test_a_profiler_is_named_and_ends_no_request(tiny_llama, tmp_path, method):
    faulty = Faulty("profiler", "torch", method)
    with start(tiny_llama, faulty) as engine:
        expected = plain_request(engine)
        real_stop = TorchProfiler.stop if method == "stop" else gives(None)
        faulty.fault = lambda *arguments: real_stop(*arguments) or raises()
        engine.start_profile(output_dir=tmp_path, num_steps=2)
        assert plain_request(engine) == expected
        with pytest.raises(RequestError, match=f"ZeroDivisionError in {faulty.name}"):
            engine.stop_profile()
        faulty.fault = None
        engine.start_profile(output_dir=tmp_path / "later")
        plain_request(engine)
        engine.stop_profile()
    assert any((tmp_path / "later").iterdir())


@pytest.mark.parametrize("fault", [raises, gives(None), gives([]), gives([torch.ones(63)])])
def test_a_trainer_group_is_named_and_changes_no_weight(tiny_llama, fault):
    closed = []
    plugin = offering("trainer_group", Provider("mine", partial(Canned, fault, closed)))
    with small_engine(tiny_llama, plugins=[plugin]) as engine:
        expected = plain_request(engine)
        assert engine.init_weights_update_group("127.0.0.1", 1, 1, 2, backend="mine")[0]
        bucket = ["model.norm.weight"], ["float32"], [[64]]
        assert "the trainer group 'mine'" in engine.update_weights_from_distributed(*bucket)[1]
        assert "no group" in engine.destroy_weights_update_group()[1]
        assert (plain_request(engine), len(closed)) == (expected, 1)


@full
def test_ids_that_the_model_lacks_name_the_tokenizer(tiny_llama):
    faulty = Faulty("tokenizer", "huggingface", "encode")
    with start(tiny_llama, faulty) as engine:
        faulty.fault = gives([[10**6]])
        with pytest.raises(RequestError, match=faulty.name):
            engine.generate("Hi", GREEDY)


@pytest.mark.parametrize("method", [case("add", quick=True), case("remove"), case("limit_grant")])
def test_a_policy_that_chokes_on_one_request_fails_only_that_one(tiny_llama, method):
    faulty = Faulty("policy", "fcfs", method)

    def choke(policy, request, *more):
        hash(request.metadata.get("tenant"))
        return getattr(super(type(policy), policy), method)(request, *more)

    faulty.fault = choke
    with start(tiny_llama, faulty) as engine:
        expected = plain_request(engine)
        engine.pause_generation()
        running = engine.generate(None, GREEDY | {"max_new_tokens": 100}, PROMPT, stream=True)
        pause_after(engine, 2)
        waiting, bad, later = (
            engine.generate(None, GREEDY, PROMPT, metadata={"tenant": tenant}, stream=True)
            for tenant in ("a", [], "b")
        )
        engine.continue_generation()
        with pytest.raises(EngineError, match=f"TypeError in {faulty.name}: unhashable"):
            list(bad)
        for stream in (running, waiting, later):
            assert list(stream)[-1]["output_ids"][:8] == expected
        assert_at_rest(engine)


@full
@pytest.mark.parametrize("fault", [raises, gives([])], ids=["raises", "nonsense"])
def test_a_policy_that_names_no_victim_fails_those_that_run(tiny_llama, fault):
    faulty = Faulty("policy", "fcfs", "victims", fault)
    options = {"max_total_tokens": 64, "page_size": 4, "schedule_conservativeness": 0}
    with start(tiny_llama, faulty, **options) as engine:
        with pytest.raises(EngineError, match=faulty.name):
            engine.generate(None, ENDLESS, [[1] * 20, [2] * 20])
        assert_at_rest(engine)


@pytest.mark.parametrize("tiered", [False, pytest.param(True, marks=full)])
@pytest.mark.parametrize(
    ("method", "nonsense"),
    [
        case("match", [gives(None), gives(PrefixMatch([10**6])), gives(PrefixMatch([0]))]),
        case("record_hit", []),
        case("insert", [gives(None), gives([0])]),
        case("evict", [gives([]), gives([1] * 99), gives(range(1, 33))], quick=True),
        case("clear", []),
    ],
)
def test_a_failing_cache_fails_no_request(tiny_llama, caplog, method, nonsense, tiered):
    faulty = Faulty("cache", "radix", method)
    prompts = [[id_ // 2] * 30 + [id_] for id_ in range(12)]
    options = {"max_total_tokens": 128, "page_size": 4, "enable_hierarchical_cache": tiered}
    with start(tiny_llama, faulty, **options) as engine:

        def outputs():
            results = engine.generate(None, GREEDY, prompts)
            assert_at_rest(engine)
            assert engine.flush_cache().success
            return [result["output_ids"] for result in results], results

        expected, _ = outputs()
        for fault in (raises, *nonsense, None):
            faulty.fault = fault
            found, results = outputs()
            assert found == expected
        assert any(result["meta_info"]["cached_tokens"] for result in results)
    assert (
        len(re.findall(f"Caching failed with ZeroDivisionError in {faulty.name}", caplog.text)) == 1
    )


@full
def test_a_failed_step_spares_the_requests_that_wait(tiny_llama):
    faulty = Faulty("sampler", "torch", "sample")
    with start(tiny_llama, faulty, max_running_requests=1, **ROOMY) as engine:
        expected = plain_request(engine)
        running = engine.generate(None, ENDLESS, PROMPT, stream=True)
        waiting = engine.generate(None, GREEDY, PROMPT, stream=True)
        wait_until(lambda: state(engine)["num_waiting_reqs"] == 1)

        def once(*_):
            faulty.fault = None
            raise ValueError("half a character: \ud83d")

        faulty.fault = once
        with pytest.raises(EngineError, match=f"ValueError in {faulty.name}"):
            list(running)
        assert list(waiting)[-1]["output_ids"] == expected


@full
@pytest.mark.parametrize(
    ("method", "survives"), [("acquire", True), ("select", True), ("advance", False)]
)
def test_a_lora_backend(tiny_llama, tmp_path, method, survives):
    adapter = Tuned(Reference(tiny_llama), tmp_path, **MIXED["all"]).path
    faulty = Faulty("lora", "torch", method)
    with start(tiny_llama, faulty, lora_paths=[f"a={adapter}"]) as engine:
        faulty.fault = raises
        with pytest.raises(EngineError, match=f"ZeroDivisionError in {faulty.name}"):
            engine.generate(None, GREEDY, PROMPT, lora_path="a")
        faulty.fault = None
        assert engine.is_alive == survives
        if survives:
            engine.generate(None, GREEDY, PROMPT, lora_path="a")
            assert_at_rest(engine)


@full
def test_a_media_processor(tmp_path):
    faulty = Faulty("media", "idefics3", "prepare")
    with start(write_vision_model(tmp_path, "idefics3"), faulty) as engine:
        for fault in (raises, gives(None), gives([None])):
            faulty.fault = fault
            with pytest.raises(EngineError, match=faulty.name):
                engine.generate("<image>", GREEDY, image_data=picture(0))
        assert_at_rest(engine)


@full
@pytest.mark.parametrize(
    ("kind", "real", "method"),
    [
        ("tokenizer", "huggingface", "encode_chat"),
        ("tool_parser", "qwen", "open"),
        ("reasoning_parser", "qwen3", "open"),
    ],
)
def test_a_provider_that_a_route_calls(tiny_llama, kind, real, method):
    faulty = Faulty(kind, real, method)
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    chat["tools"] = [{"type": "function", "function": {"name": "f"}}]
    with serve_here(tiny_llama, max_total_tokens=4096, **faulty.keywords) as server:
        for fault in (raises, *(BAD_STREAMS[:2] if method == "open" else ())):
            faulty.fault = fault
            for stream in (False, True):
                answer = server.post("/v1/chat/completions", **chat, stream=stream)
                assert re.search(faulty.name, answer.text)
                assert "oops" not in answer.text
        faulty.fault = None
        server.call("/v1/chat/completions", **chat)


@full
def test_a_command(capsys, monkeypatch):
    faulty = Faulty("command", "doctor", "run", raises)
    monkeypatch.setattr(
        "tests.support.faulty.graftwork_commands", faulty.graftwork_commands, raising=False
    )
    assert main(["faulty", "--plugins", "tests.support.faulty"]) == 1
    assert re.search(f"ZeroDivisionError in {faulty.name}", capsys.readouterr().err)


@pytest.fixture
def in_children(monkeypatch, tmp_path):
    """Gives the engine's keywords, and the file whose existence sets the fault off."""

    def arrange(kind, real, method):
        monkeypatch.setenv("FAULTY", f"{kind} {real} {method} {tmp_path / 'switch'}")
        monkeypatch.delitem(sys.modules, "tests.support.faulty")
        keywords = {"plugins": ["tests.support.faulty"], "in_process": False}
        return keywords | {KINDS[kind].option: "faulty"}, tmp_path / "switch"

    return arrange


@full
def test_a_balancer_fails_no_request(tiny_llama, in_children, capfd):
    keywords, switch = in_children("balancer", "round_robin", "choose")
    switch.touch()
    with small_engine(tiny_llama, dp_size=2, **keywords) as engine:
        assert len(plain_request(engine)) == 8
    assert "ZeroDivisionError in the balancer 'faulty'" in capfd.readouterr().err


@full
def test_a_launcher_is_named(tiny_llama, in_children):
    keywords, switch = in_children("launcher", "local", "start")
    switch.touch()
    with pytest.raises(EngineError, match="ZeroDivisionError in the rank launcher 'faulty'"):
        small_engine(tiny_llama, tp_size=2, **keywords)


@full
def test_a_failed_step_stops_several_ranks_and_is_named(tiny_llama, in_children):
    keywords, switch = in_children("attention", "torch_native", "prepare")
    with small_engine(tiny_llama, tp_size=2, **keywords) as engine:
        switch.touch()
        with pytest.raises(
            EngineError, match="ZeroDivisionError in the attention backend 'faulty'"
        ):
            plain_request(engine)
        assert not engine.is_alive


@full
@pytest.mark.parametrize(("method", "survives"), [("open", True), ("poll", False)])
def test_a_transfer(tiny_llama, method, survives):
    faulty = Faulty("transfer", "fake", method)
    with start(tiny_llama, faulty, disaggregation_mode="decode") as engine:
        faulty.fault = raises
        with pytest.raises(EngineError, match=f"ZeroDivisionError in {faulty.name}"):
            plain_request(engine)
        faulty.fault = None
        assert engine.is_alive == survives
        if survives:
            assert_at_rest(engine)


@full
@pytest.mark.parametrize(("method", "survives"), [("prepare", True), ("extend", False)])
def test_a_tier(tiny_llama, monkeypatch, method, survives):
    from graftwork_cache_hierarchical import _index

    with small_engine(tiny_llama, enable_hierarchical_cache=True) as engine:
        monkeypatch.setattr(_index.HostIndex, method, FunctionType(raises.__code__, vars(_index)))
        with pytest.raises(EngineError, match="ZeroDivisionError in the cache tier 'hierarchical'"):
            plain_request(engine)
        monkeypatch.undo()
        assert engine.is_alive == survives
        if survives:
            assert_at_rest(engine)


@full
def test_an_exchange_is_named(variant, in_children):
    keywords, switch = in_children("exchange", "all_to_all", "run")
    with small_engine(variant("mixtral"), tp_size=2, ep_size=2, **keywords) as engine:
        switch.touch()
        with pytest.raises(EngineError, match="ZeroDivisionError in the token exchange 'faulty'"):
            plain_request(engine)
