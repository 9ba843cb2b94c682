"""Our providers, each given a plausible fault. `test_suites_catch_faults.py` expects these to fail.

A fault takes the place of one method, and is given the sound one first.
"""

from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from fastapi import Request

from graftwork import testing
from graftwork.api import ConfigurationError, Drafts, Provider
from graftwork.registry import Setup
from graftwork_server.api import Router, Routes
from graftwork_server.testing import RoutesContract
from tests.contract import (
    test_loaders,
    test_models,
    test_poolers,
    test_telemetry,
    test_trainer_groups,
)
from tests.support import adapters
from tests.support.processes import free_port
from tests.support.site import offering
from tests.support.vision import picture, saved, write_vision_model


@dataclass(frozen=True)
class Fault:
    suite: type
    test: str
    """The one that must notice."""
    message: str


FAULTS = {}


def expect(name, suite, test, message="assert|AssertionError|Failed", **attributes):
    FAULTS[name] = Fault(suite, test, message)
    globals()[f"Test_{name}"] = type(f"Test_{name}", (suite,), attributes)


@pytest.fixture(autouse=True)
def spoil_before_any_fixture_of_the_suite(request, monkeypatch):
    if hasattr(request.cls, "spoil"):
        request.cls.spoil(monkeypatch)


def fault(suite, provider, method, caught_by, **settings):
    """`method` may be a path such as `index.clear`. With None, the fault is the constructor's."""

    def register(replacement):
        def spoil(monkeypatch):
            sound_build = Setup.build

            def build(setup, entry, context):
                built = owner = sound_build(setup, entry, context)
                if (entry.kind.name, entry.name) != (suite.kind, provider):
                    return built
                if method is None:
                    return replacement(built)
                *path, name = method.split(".")
                for step in path:
                    owner = getattr(owner, step)
                setattr(owner, name, partial(replacement, getattr(owner, name)))
                return built

            monkeypatch.setattr(Setup, "build", build)

        expect(replacement.__name__, suite, caught_by, provider=provider, spoil=spoil, **settings)

    return register


@fault(
    testing.PlatformContract, "cpu", "download", "test_download_sees_earlier_work_and_no_later_work"
)
def platform_downloads_late(download, tensor):
    return SimpleNamespace(wait=lambda: download(tensor).wait())


attention = partial(fault, testing.AttentionContract, "torch_native")


@attention("attend", "test_one_prepare_serves_every_layer")
def attention_keeps_the_first_layers_pool(attend, queries, kv, out):
    attend(queries, vars(attend.__self__).setdefault("kept", kv), out)


@attention(None, "test_it_does_not_refuse_everything")
def attention_refuses_everything(backend):
    raise ConfigurationError("Not this shape.")


@fault(testing.KernelContract, "torch", "causal_conv", "test_recurrent_ops_go_on_from_their_state")
def kernels_forget_the_state(causal_conv, x, weight, state, sequences):
    return causal_conv(x, weight, state.clone(), sequences)


@fault(
    testing.KernelContract,
    "torch",
    "prompt_attention",
    "test_prompts_attend_to_all_of_themselves_and_to_no_other",
)
def kernels_join_the_prompts(prompt_attention, prompts):
    return prompt_attention(replace(prompts, lengths=[sum(prompts.lengths)]))


@fault(testing.KVWriteContract, "torch", "write_kv", "test_write_kv_rounds_and_saturates")
def kernels_overflow_the_pool(write_kv, keys, values, kv, slots):
    for pool, heads in ((kv.keys, keys), (kv.values, values)):
        pool.view(torch.uint8).flatten(0, 1)[slots] = heads.to(pool.dtype).view(torch.uint8)


@fault(
    testing.PackedKernelContract, "torch", "packed_linear", "test_many_tokens_match_the_reference"
)
def kernels_ignore_offsets(packed_linear, x, weight, bias, out):
    plain = replace(weight, packing=replace(weight.packing, offsets=False), offsets=None)
    packed_linear(x, plain, bias, out)


@fault(testing.SamplerContract, "torch", "sample", "test_draw_ignores_batch_row_and_hints")
def sampler_mixes_in_the_row(sample, batch):
    return sample(replace(batch, positions=batch.positions + batch.rows))


@fault(
    testing.LogitProcessorContract,
    "disallowed_tokens",
    "process",
    "test_a_row_depends_on_neither_its_batch_nor_a_retraction",
    examples=({"token_ids": [1]}, {"token_ids": [2]}),
)
def processor_uses_the_first_requests_settings(process, batch):
    return process(replace(batch, requests=[batch.requests[0]] * len(batch.requests)))


class Proposers(testing.ProposerContract):
    @pytest.fixture
    def checkpoints(self, tiny_llama):
        return {"model_path": tiny_llama}


proposer = partial(
    fault, Proposers, "NGRAM", "propose", "test_it_drafts_within_its_limits_and_changes_nothing"
)


@proposer()
def proposer_never_drafts(propose, requests):
    return Drafts(counts=[0] * len(requests), token_ids=[])


@proposer(message=".*EngineError|assert|AssertionError")
def proposer_drafts_too_many(propose, requests):
    counts = [request.max_drafts + 1 for request in requests]
    return Drafts(counts=counts, token_ids=[5] * sum(counts))


@fault(testing.DraftPolicyContract, "fixed", "choose", "test_quotas_fit_their_offers")
def draft_policy_gives_each_request_the_whole_room(choose, offer):
    return choose(replace(offer, room=offer.room * offer.num_requests))


@fault(testing.DraftPolicyContract, "fixed", "choose", "test_quotas_fit_their_offers")
def draft_policy_gives_a_float(choose, offer):
    quota = choose(offer)
    return replace(quota, length=float(quota.length))


policy = partial(fault, testing.PolicyContract, "fcfs")


@policy("candidates", "test_every_request_is_admitted_once")
def policy_starves_long_prompts(candidates):
    return (request for request in candidates() if request.num_prompt_tokens < 5)


@policy("limit_grant", "test_a_grant_is_within_the_offer")
def policy_grants_nothing(limit_grant, request, num_tokens):
    return num_tokens // 2


@fault(testing.BalancerContract, "round_robin", "choose", "test_only_offered_replicas_are_chosen")
def balancer_gives_an_index(choose, request, replicas):
    return [replica.dp_rank for replica in replicas].index(choose(request, replicas))


@fault(testing.LauncherContract, "local", "close", "test_no_rank_outlives_close")
def launcher_leaves_its_ranks_running(close):
    """They end with this process, when their input closes."""


@fault(
    testing.NodeLauncherContract,
    "tcp",
    "link_nodes",
    "test_a_node_that_ends_is_named_after_its_last_message",
    options=property(lambda self: {"dist_init_addr": f"127.0.0.1:{free_port()}"}),
)
def launcher_hides_a_lost_node(link_nodes):
    link = link_nodes()

    def receive(timeout):
        arrival = link.receive(timeout)
        return arrival if arrival and isinstance(arrival[1], bytes) else None

    return SimpleNamespace(send=link.send, receive=receive, close=link.close)


@fault(testing.ExchangeContract, "all_to_all", "run", "test_padding_and_idle_ranks_spoil_nothing")
def exchange_sends_idle_rows_to_the_first_expert(run, tokens):
    return run(replace(tokens, ids=tokens.ids.clamp(min=0)))


@fault(
    test_trainer_groups.TestGloo,
    "gloo",
    "receive",
    "test_buckets_arrive_whole_and_are_not_overwritten",
)
def trainer_group_reuses_its_buffer(receive, bucket):
    first, *others = receive(bucket)
    return [vars(receive.__self__).setdefault("kept", first).copy_(first), *others]


cache = partial(fault, testing.CacheContract, "radix")


@cache("match", "test_namespaces_share_nothing")
def cache_looks_in_the_wrong_namespace(match, key):
    return match(replace(key, namespace=key.namespace or "a"))


@cache("clear", "test_clear_forgets_pages_in_use_too")
def cache_clears_by_evicting(clear):
    clear.__self__.evict(1000)


@fault(
    testing.TierContract,
    "hierarchical",
    "index.clear",
    "test_it_comes_to_rest_and_is_empty_after_a_clear",
)
def tier_survives_a_clear(clear):
    pass


class Storages(testing.StorageContract):
    @pytest.fixture
    def settings(self, tmp_path):
        return {"path": str(tmp_path)}


@fault(Storages, "file", "count", "test_a_count_stops_at_the_first_gap")
def storage_counts_past_a_gap(count, keys):
    return sum(count([key]) for key in keys)


@fault(
    testing.TransferContract,
    "zmq",
    "send",
    "test_bytes_and_notes_reach_their_own_request_in_any_order",
)
def transfer_drops_the_note(send, request_id, note):
    send(request_id, b"")


@fault(
    test_loaders.TestSafetensors,
    "safetensors",
    "weights",
    "test_yields_tensors_that_nobody_asked_for",
)
def loader_hides_leftovers(weights, request):
    return ((name, tensor) for name, tensor in weights(request) if name in request.shapes)


@fault(test_models.TestQwen2, "qwen2", "forward", "test_matches_the_reference")
def model_doubles_its_positions(forward, batch):
    return forward(replace(batch, positions=batch.positions * 2))


@fault(test_poolers.TestEveryMode, "standard", "fold", "test_chunks_agree_with_the_whole")
def pooler_forgets_earlier_chunks(fold, chunks):
    return fold(replace(chunks, is_first=torch.ones_like(chunks.is_first)))


@fault(testing.QuantizationContract, "fp8", "recipe", "test_leaves_other_matrices_plain")
def quantization_packs_the_router(recipe, matrix):
    return recipe(replace(matrix, role="projection", name="model.layers.0.mlp.up_proj.weight"))


lora = partial(fault, adapters.PeftContract, "torch")


@lora("select", "test_each_token_gets_its_own_adapter")
def lora_applies_one_adapter_to_all(select, slots):
    return select(slots * 0 + slots[0])


@lora("acquire", "test_a_name_that_is_loaded_again_gets_its_new_contents")
def lora_hashes_the_name(acquire, request_id, name):
    acquire(request_id, name)
    return name


@lora("restore", "test_lost_buffers_are_restored")
def lora_restores_nothing(restore):
    pass


class Media(testing.MediaContract):
    @pytest.fixture
    def checkpoint(self, tmp_path):
        return write_vision_model(tmp_path, "qwen2_5_vl")

    @pytest.fixture
    def images(self):
        return [saved(picture(0)), saved(picture(1))]


@fault(Media, "qwen2_5_vl", "prepare", "test_reads_no_file_for_a_remote_caller")
def media_trusts_every_caller(prepare, request):
    return prepare(replace(request, is_remote=False))


class Tokenizers(testing.TokenizerContract):
    @pytest.fixture
    def path(self, tiny_llama):
        return tiny_llama


@fault(Tokenizers, "huggingface", "encode", "test_text_survives_a_round_trip")
def tokenizer_truncates(encode, texts, **settings):
    return [token_ids[:512] for token_ids in encode(texts, **settings)]


@fault(testing.DetokenizerContract, "incremental", "open", "test_output_continues_the_prompt")
def detokenizer_ignores_the_prompt(open, request):
    return open(replace(request, prompt_ids=()))


@fault(
    testing.GrammarContract, "llguidance", "compile", "test_a_keyword_is_enforced_unless_declared"
)
def grammar_skips_a_keyword(compile, grammar):
    return compile(replace(grammar, text=grammar.text.replace('"maxProperties"', '"x-skipped"')))


def all_at_the_end(stream):
    parts = []

    def push(text, final=False):
        parts.append(text)
        return stream.push("".join(parts), final=True) if final else []

    return SimpleNamespace(push=push)


@fault(testing.ToolParserContract, "qwen", "open", "test_text_is_released_before_the_reply_ends")
def tool_parser_does_not_stream(open, tools):
    return all_at_the_end(open(tools))


reasoning = partial(fault, testing.ReasoningParserContract, "qwen3", "open")


@reasoning("test_thoughts_and_text_are_released_before_the_reply_ends")
def reasoning_parser_does_not_stream(open, state):
    return all_at_the_end(open(state))


@reasoning("test_separates_thinking_however_it_is_split")
def reasoning_parser_reads_each_part_alone(open, state):
    return SimpleNamespace(push=lambda text, final=False: open(state).push(text, final=True))


@fault(
    test_telemetry.TestCustomLabels,
    "custom_labels",
    "process",
    "test_examples_pass_from_many_threads",
)
def middleware_changes_the_request_in_place(process, request):
    request.sampling_params["max_new_tokens"] = 1
    return process(request)


@fault(
    testing.ObserverContract,
    "logs",
    "request_ended",
    "test_a_request_may_end_at_any_stage",
    message="ZeroDivisionError",
)
def observer_expects_some_output(request_ended, request):
    return (request.ended_at - request.received_at) / len(request.output_ids)


@fault(testing.ProfilerContract, "torch", "stop", "test_each_trace_has_files_of_its_own")
def profiler_takes_a_fraction_for_a_suffix(stop, stem):
    stop(stem.with_suffix(""))


class Trusting(Routes):
    def routers(self):
        router = Router()

        @router.post("/echo")
        async def echo(request: Request):
            return (await request.json())["text"]

        return [router]


expect(
    "routes_trust_the_body",
    RoutesContract,
    "test_no_bad_body_is_the_servers_fault",
    provider="echo",
    plugins=[offering("routes", Provider("echo", Trusting))],
)
expect(
    "command_shows_a_traceback",
    testing.CommandContract,
    "test_a_bad_word_is_refused_or_harmless",
    provider="double",
    plugins=["tests.support.faulty_command"],
    arguments=["21"],
)
