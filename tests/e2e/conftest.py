import json
from pathlib import Path

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.servers import Server

pytest.register_assert_rewrite("tests.e2e.agents")

TEMPLATE = """{{ bos_token }}
{%- if peek %}{{ messages.__class__.__name__ }}{% endif %}
{%- if mood %}Be {{ mood }}.{% endif %}
{%- for tool in tools or [] %}Tool: {{ tool.function.name }}.{% endfor %}
{%- for message in messages %}<|turn|>{{ message.role }}: {{ message.content or '' }}
  {%- for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
  {{- eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant: {% endif %}"""


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    """A tiny Llama with room for long requests, a template with tools, and top_k=1 by default."""
    path = Path(write_checkpoint(tmp_path_factory.mktemp("served"), max_position_embeddings=4096))
    (path / "chat_template.jinja").write_text(TEMPLATE)
    generation = path / "generation_config.json"
    defaults = {"do_sample": True, "top_k": 1}
    generation.write_text(json.dumps(json.loads(generation.read_text()) | defaults))
    return str(path)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, served_model):
    flags = "--served-model-name acme/tiny --max-running-requests 4 --max-total-tokens 20000"
    flags += " --max-body-bytes 200000 --enable-cache-report --log-level-http WARNING"
    flags += " --plugins tests.support.pacing"
    with Server(tmp_path_factory.mktemp("server"), served_model, *flags.split()) as server:
        yield server.ready()


@pytest.fixture
def server(shared_server):
    """After each test, every page must be accounted for and nothing may have crashed."""
    logged = len(shared_server.log)
    yield shared_server
    state = shared_server.wait_for_requests(running=0)
    assert state["num_free_pages"] + state["num_cached_pages"] == state["num_pages"]
    assert "Traceback" not in shared_server.log[logged:]
