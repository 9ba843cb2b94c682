"""A server with parsers, whose tiny model can be told what to say next."""

import contextlib
from pathlib import Path

from graftwork import Engine
from graftwork.api import LogitProcessor, Provider, hookimpl
from graftwork_routes_anthropic.routes import AnthropicRoutes
from graftwork_routes_responses.routes import ResponsesRoutes
from graftwork_server.api import RoutesContext, ServerOptions, Service, create_app
from graftwork_server.listener import Listener
from graftwork_server.openai.routes import OpenAIRoutes
from graftwork_server.routes.native import NativeRoutes
from tests.support import pacing
from tests.support.checkpoints import EOS_ID, TURN_START_ID, write_checkpoint
from tests.support.servers import Caller

KEY = "secret"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
"""Special tokens here, which decoding would skip."""
THINK_ID = TURN_START_ID + 1
TEMPLATE = """{{ bos_token }}
{%- for tool in tools or [] %}{{ tool.function.name }}?{% endfor %}
{%- for message in messages %}<|turn|>{{ message.role }}:
  {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
  {%- endfor %}{{ eos_token }}
{%- endfor %}<|turn|>assistant:
{%- if force_thinking %}<think>{% elif skip_thinking %}<think></think>{% endif %}"""


class Prompter(LogitProcessor):
    """Favours the script's next token, and then the end. A grammar still overrules it."""

    def process(self, batch):
        for logits, request in zip(batch.logits, batch.requests, strict=True):
            script = request.custom_params["script"][len(request.output_ids) :]
            logits[script[0] if script else EOS_ID] += 1000
            logits[list(b'"}]')] += 500
            logits[THINK_ID] -= 100
        return batch.logits


class Plugin:
    @hookimpl
    def graftwork_logit_processors(self):
        yield Provider("prompter", Prompter)


class Agent(Caller):
    def __init__(self, engine):
        super().__init__()
        self.engine, self.prompts, self._script = engine, [], []
        self._processors = ["prompter"]
        generate = engine.async_generate

        def scripted(**keywords):
            self.prompts.append(keywords.get("input_ids"))
            keywords["sampling_params"] |= {"custom_params": {"script": self._script}}
            keywords["sampling_params"].setdefault("temperature", 0)
            return generate(**keywords, logit_processors=self._processors)

        engine.async_generate = scripted

    def says(self, text, *, slowly=False):
        """Returns the number of its tokens, without the end."""
        self._script = self.engine.tokenizer.encode([text], add_special_tokens=False)[0]
        self._processors = ["prompter", "slow"] if slowly else ["prompter"]
        return len(self._script)

    @property
    def last_prompt(self):
        return self.engine.tokenizer.decode(self.prompts[-1], skip_special_tokens=False)


def write_agent_model(folder):
    from transformers import AutoTokenizer

    path = write_checkpoint(folder, max_position_embeddings=2048)
    tokenizer = AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.save_pretrained(path)
    Path(path, "chat_template.jinja").write_text(TEMPLATE)
    return path


@contextlib.contextmanager
def serve_agent(model, **options):
    options["plugins"] = [Plugin(), pacing]
    engine = Engine(model_path=model, device="cpu", in_process=True, **options)
    with engine, Listener("127.0.0.1", 0) as listener:
        service = Service(ServerOptions(api_key=KEY, enable_cache_report=True))
        service.attach(engine)
        kinds = OpenAIRoutes, NativeRoutes, ResponsesRoutes, AnthropicRoutes
        routes = {kind.__name__: kind(RoutesContext(service=service)) for kind in kinds}
        listener.start(create_app(service, routes), "error")
        with contextlib.closing(Agent(engine)) as agent:
            agent.open(listener.port)
            agent.openai.api_key = KEY
            agent.http.headers["authorization"] = f"Bearer {KEY}"
            yield agent
