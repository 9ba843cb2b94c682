"""Records the fields of a server's replies: `python -m tests.compatibility.replies`.

Replies are built as dicts, so their fields can only be learnt by asking. The native routes pass on
what `Engine` returns, which is therefore covered too.
"""

import json
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from graftwork.api import Middleware, Provider, hookimpl, option
from graftwork_routes_anthropic.routes import AnthropicRoutes
from graftwork_routes_responses.routes import ResponsesRoutes
from graftwork_server.openai.routes import OpenAIRoutes
from graftwork_server.routes.native import NativeRoutes
from graftwork_telemetry_prometheus.routes import MetricsRoutes
from tests.support import agents
from tests.support.encoders import Checkpoint
from tests.support.servers import serve_here
from tools.public_surface import read, update

REPLIES = Path(__file__).with_name("replies.json")

SCRIPT = '<think>Hm.</think>Yes.<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "now"}}]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "When?"}], "max_tokens": 80}
DETAILS = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1}
DETAILS |= {"token_ids_logprob": [5], "return_hidden_states": True}
USAGE = {"stream_options": {"include_usage": True}}

STREAMABLE = {
    "/generate": {"text": "When?", "sampling_params": {"max_new_tokens": 4}, **DETAILS},
    "/v1/completions": {"model": "m", "prompt": "When?", "max_tokens": 4, "logprobs": 1},
    "/v1/chat/completions": {**CHAT, "tools": TOOLS, "logprobs": True, "top_logprobs": 1},
    "/v1/responses": {"input": "When?", "tools": [{"type": "function", "name": "now"}]},
    "/v1/messages": {
        **CHAT,
        "tools": [{"name": "now"}],
        "thinking": {"type": "enabled", "budget_tokens": 40},
    },
}
GENERATING = [
    *(("POST", path, body) for path, body in STREAMABLE.items()),
    *(("POST", path, body | {"stream": True} | USAGE) for path, body in STREAMABLE.items()),
    *(("POST", path, {"max_tokens": "many"}) for path in STREAMABLE),
    ("POST", "/generate", {"text": "When?", "sampling_params": {"stop": "Hm"}}),
    ("POST", "/v1/messages/count_tokens", CHAT),
    ("POST", "/v1/score", {"query": "a", "items": ["b"], "label_token_ids": [5]}),
    ("POST", "/tokenize", {"prompt": "a"}),
    ("POST", "/detokenize", {"tokens": [97]}),
    ("POST", "/parse_function_call", {"text": SCRIPT, "tools": TOOLS}),
    ("POST", "/separate_reasoning", {"text": SCRIPT}),
    *(("GET", path, None) for path in ("/server_info", "/model_info", "/v1/models", "/v1/loads")),
    *(("GET", path, None) for path in ("/get_load", "/get_weight_version", "/profile", "/metrics")),
    ("POST", "/pause_generation", {}),
    ("POST", "/continue_generation", {}),
    ("POST", "/begin_weight_update", {}),
    ("POST", "/end_weight_update", {}),
    # These are refused, in a reply with the same fields.
    ("POST", "/update_weights_from_disk", {"model_path": "/"}),
    ("POST", "/load_lora_adapter", {"lora_name": "a", "lora_path": "/"}),
    ("POST", "/unload_lora_adapter", {"lora_name": "a"}),
]
CLASSIFYING = [
    ("POST", "/encode", {"text": "a"}),
    ("POST", "/classify", {"text": "a"}),
    ("POST", "/v1/embeddings", {"input": "a"}),
    ("POST", "/v1/classify", {"input": "a"}),
    ("POST", "/v1/rerank", {"query": "a", "documents": ["b"], "return_documents": True}),
]


@dataclass(frozen=True)
class Options:
    scripted: bool = option(True, "Have the model say `SCRIPT`.")


class Scripted(Middleware):
    def process(self, request):
        [script] = self.context.tokenizer.encode([SCRIPT], add_special_tokens=False)
        params = {**request.sampling_params, "temperature": 0, "custom_params": {"script": script}}
        return replace(request, sampling_params=params, logit_processors=["prompter"])


class Plugin(agents.Plugin):
    @hookimpl
    def graftwork_middleware(self):
        yield Provider("scripted", Scripted, options=Options, selected_by="scripted")


def current_replies(folder):
    surface = defaultdict(set)
    with _serve_generator(agents.write_agent_model(folder / "generator")) as server:
        _ask(server, GENERATING, surface)
    with serve_here(Checkpoint(folder / "classifier", "bert", labels=["fits"]).path) as server:
        _ask(server, CLASSIFYING, surface)
    # Which options there are depends on what is installed, and the other snapshot has them.
    options = {name.removeprefix("option ") for name in read() if name.startswith("option ")}
    options |= {name.removeprefix("command serve ") for name in read()} | {"scripted"}
    echoed = re.compile(r"reply 200 /server_info\.(\w+)")
    return {
        name: facts
        for name, facts in surface.items()
        if not ((found := echoed.match(name)) and found[1] in options)
    }


def _serve_generator(model):
    return serve_here(
        model,
        server_options={"admin_api_key": "root", "enable_cache_report": True},
        routes=[OpenAIRoutes, NativeRoutes, ResponsesRoutes, AnthropicRoutes, MetricsRoutes],
        plugins=[Plugin()],
        tool_call_parser="auto",
        reasoning_parser="auto",
        enable_metrics=True,
        enable_profiler=True,
        enable_return_hidden_states=True,
        max_total_tokens=2048,
    )


def _ask(server, calls, surface):
    for method, path, body in calls:
        reply = server.http.request(method, path, json=body, headers={"x-api-key": "root"})
        for name, facts in reply_parts(f"reply {reply.status_code} {path}", reply):
            surface[name] |= facts


def reply_parts(name, reply):
    media_type = reply.headers["content-type"].partition(";")[0]
    if media_type == "application/json":
        yield from value_parts(name, reply.json())
    elif media_type == "text/event-stream":
        for event in re.findall(r"(?m)^data: (\{.*)", reply.text):
            yield from value_parts(f"{name} event", json.loads(event))
    else:
        for metric, kind in re.findall(r"(?m)^# TYPE (sglang:\S+) (\w+)", reply.text):
            yield f"metric {metric}", {f"is a {kind}"}


def value_parts(name, value):
    match value:
        case dict():
            yield name, {"gives object"}
            # Only the first part of a streamed call has a type, and there may be no second.
            tag = f"<{value['type']}>" if value.get("type", "function") != "function" else ""
            # A completion's `top_logprobs` has tokens for keys.
            is_data = name.endswith("logprobs.top_logprobs[]")
            for key, item in value.items():
                yield from value_parts(f"{name}{tag}.{'*' if is_data else key}", item)
        case list():
            yield name, {"gives list"}
            for item in value:
                yield from value_parts(f"{name}[]", item)
        case None:
            yield name, set()
        case _:
            kinds = {bool: "boolean", str: "string"}
            yield name, {f"gives {kinds.get(type(value), 'number')}"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        update(REPLIES, lambda: current_replies(Path(temporary)))
