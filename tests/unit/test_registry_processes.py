"""`plugins` and `disable_plugins` reach the process that runs the step loop."""

import os

from graftwork import Engine

# It takes a name that an installed package has, so the child starts only if it hides that one.
PLUGIN = """
import os
from pathlib import Path

from graftwork.api import Provider, hookimpl


def build(context):
    Path(__file__).with_suffix(".pid").write_text(str(os.getpid()))
    return context.build("fcfs")


@hookimpl
def graftwork_scheduling_policies():
    yield Provider("lpm", build)
"""


def test_a_given_plugin_replaces_a_disabled_one_in_the_child(tmp_path, monkeypatch, tiny_llama):
    (tmp_path / "acme_lpm.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    with Engine(
        model_path=tiny_llama,
        skip_tokenizer_init=True,
        plugins=["acme_lpm"],
        disable_plugins=["graftwork-schedulers-prefix"],
        schedule_policy="lpm",
    ) as engine:
        sampling = {"max_new_tokens": 2, "ignore_eos": True}
        result = engine.generate(input_ids=[1, 2, 3], sampling_params=sampling)
    assert len(result["output_ids"]) == 2
    assert int((tmp_path / "acme_lpm.pid").read_text()) != os.getpid()
