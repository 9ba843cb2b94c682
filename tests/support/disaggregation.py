"""A prefill engine and a decode engine that are called as one."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from graftwork.api import EngineError
from tests.support import deferred_ranks
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import GREEDY, wait_until
from tests.support.parity import open_engine
from tests.support.processes import free_port
from tests.support.servers import read_events
from tests.support.variants import ALL

PREFILL = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
DECODE = {"disaggregation_mode": "decode"}
PARTNERS = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}
STAGED_PARTNERS = PARTNERS | {"pp_size": 2, "ep_size": 2}

_ROOMS = itertools.count(1000)
_TEXT = "Grafts take best in early spring, when the sap has begun to rise. " * 2
_GREEDY = {"temperature": 0, "max_new_tokens": 8}
_SAMPLED = {"temperature": 0.8, "seed": 3, "max_tokens": 8, "frequency_penalty": 1.0}
_CHAT = {"model": "default", "messages": [{"role": "user", "content": _TEXT}], **_SAMPLED}
_COMPLETION = {"model": "default", "prompt": _TEXT, **_SAMPLED}
_SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
REQUESTS = [
    ("/generate", {"text": _TEXT, "sampling_params": _GREEDY}),
    ("/generate", {"text": _TEXT[3:], "sampling_params": _GREEDY, **_SCORED}),
    ("/generate", {"text": _TEXT[5:], "sampling_params": _GREEDY, **_SCORED, "stream": True}),
    ("/generate", {"input_ids": [[7], list(range(40))], "sampling_params": _GREEDY}),
    ("/v1/completions", _COMPLETION | {"prompt": [_TEXT, "A"], "n": 2}),
    ("/v1/completions", _COMPLETION | {"prompt": [_TEXT[7:]], "echo": True, "logprobs": 1}),
    ("/v1/completions", _COMPLETION | {"stream": True}),
    ("/v1/chat/completions", _CHAT | {"n": 3, "logprobs": True}),
    ("/v1/chat/completions", _CHAT | {"regex": "[a-f]{6}", "stream": True}),
]


class Pair:
    """It does what a router does. `threads` run the calls that a test doesn't wait for."""

    def __init__(self, prefill, decode, threads):
        self.prefill, self.decode, self.threads = prefill, decode, threads
        self.port = prefill.get_server_info()["disaggregation_bootstrap_port"]

    def meeting(self):
        room = next(_ROOMS)
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.port, "bootstrap_room": room}

    def start(self, *arguments, **keywords):
        """The futures of both halves."""
        keywords = self.meeting() | keywords
        engines = self.prefill, self.decode
        return [self.threads.submit(e.generate, *arguments, **keywords) for e in engines]

    def generate(self, *arguments, **keywords):
        prefill, decode = self.start(*arguments, **keywords)
        self.last_prefill = prefill.result()
        return decode.result()

    def catch_up(self, **keywords):
        """Each has now heard all that the other has said, as a refusal has come the same way."""
        meeting, engines = self.meeting() | keywords, enumerate((self.prefill, self.decode))
        for half in [self.threads.submit(e.generate, None, {}, [i], **meeting) for i, e in engines]:
            with pytest.raises(EngineError, match="disagree on the prompt"):
                half.result(60)

    def deliver(self, prompts, params, **keywords):
        """The futures of the decode halves, which have their KV and wait in a paused engine."""
        self.decode.pause_generation("in_place")
        started = [self.start(None, params, prompt, **keywords) for prompt in prompts]
        for prefill, _ in started:
            prefill.result(60)
        self.catch_up(**keywords)
        return [decode for _, decode in started]

    def assert_at_rest(self):
        for engine in (self.prefill, self.decode):
            wait_for_rest(engine)


def states(engine):
    return engine.get_server_info()["internal_states"]


def total(engine, name):
    return sum(state[name] for state in states(engine))


def wait_for_rest(engine):
    """Nothing is left open, and every page is accounted for."""
    names = ("num_running_reqs", "num_waiting_reqs", "num_used_pages", "num_open_transfers")
    wait_until(lambda: not any(state[name] for state in states(engine) for name in names))
    for state in states(engine):
        assert state["num_free_pages"] + state["num_cached_pages"] == state["num_pages"]


def check_retraction(pair, reference, prompts, new_tokens, **keywords):
    """The prompts start in one step, so a decode pool that can't hold their outputs retracts."""
    params = GREEDY | {"max_new_tokens": new_tokens}
    halves = pair.deliver(prompts, params, return_logprob=True, **keywords)
    pair.decode.continue_generation()
    for prompt, half in zip(prompts, halves, strict=True):
        reference.assert_matches(prompt, half.result(60))
    assert total(pair.decode, "num_retractions")


@contextmanager
def open_pair(path, platform="cpu", prefill=(), decode=(), **options):
    """Float32 engines on threads, unless the options say otherwise. Both must end at rest."""
    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(64))
        halves = options | PREFILL | dict(prefill), options | DECODE | dict(decode)
        engines = [cleanup.enter_context(open_engine(path, platform, **o))[0] for o in halves]
        yield (pair := Pair(*engines, threads))
        pair.assert_at_rest()


def write_deep(path, name):
    """Its layers divide unevenly among two stages."""
    return write_checkpoint(path, name, False, **ALL[name] | {"num_hidden_layers": 3})


def open_layouts(path, platform, prefill, decode, **options):
    """A side without a layout runs on a thread."""
    ranks = {"in_process": False} | (deferred_ranks.KEYWORDS if platform == "deferred" else {})
    prefill, decode = (layout and layout | ranks for layout in (prefill, decode))
    prefill = prefill | {"disaggregation_bootstrap_port": free_port(count=2)}
    return open_pair(path, "cpu", prefill, decode, page_size=4, chunked_prefill_size=24, **options)


def assert_same_answers(front, alone, requests):
    """Two HTTP clients get the same tokens, text, endings and logprobs."""
    for path, body in requests:
        found, expected = (_answer(client, path, body) for client in (front, alone))
        assert found == pytest.approx(expected, abs=1e-3), (path, body)


def _answer(client, path, body):
    """As a flat list. Chunks may merge, so a stream counts by what it adds up to."""
    response = client.post(path, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return list(_leaves(response.json()))
    events = read_events(response.text)
    if path == "/generate":
        return list(_leaves(events[-1]))
    choices = [event["choices"][0] for event in events]
    text = "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)
    assert text
    return [text, choices[-1]["finish_reason"]]


def _leaves(value):
    if isinstance(value, dict):
        for key in sorted(value.keys() - {"id", "created", "e2e_latency", "cached_tokens"}):
            yield from (key, *_leaves(value[key]))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
