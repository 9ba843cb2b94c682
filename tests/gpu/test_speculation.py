"""Drafts under graphs. In bfloat16 a step's size changes its sums, so transformers is the judge."""

import json
from pathlib import Path

import pytest

from tests.gpu.test_engine import TOLERANCE, forest, open_engine
from tests.support.engines import GREEDY
from tests.support.parity import check_greedy
from tests.support.reference import Reference
from tests.support.speculation import PINNED, Oracle, count_drafts

FEW = PINNED | {"max_running_requests": 6, "disable_prefill_cuda_graph": True}


def test_a_model_drafts_for_itself(sized):
    path = sized("llama")
    options = FEW | {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": path}
    kinds = [{}, {"temperature": 0.7, "top_p": 0.9}, {"frequency_penalty": 0.01}]
    parameters = [GREEDY | {"max_new_tokens": 30} | kind for kind in kinds]
    with open_engine(path, **options) as engine:
        check_greedy(engine, Reference(path, device="cuda"), forest()[:8], 24, tolerance=TOLERANCE)
        results = engine.generate(input_ids=forest(1)[:3], sampling_params=parameters)
    assert all(count_drafts([result])[0] > 8 for result in results)


def test_drafts_from_the_host_are_accepted_and_rejected(sized):
    path, oracle, prompts = sized("llama"), Oracle(), forest()[:8]
    with open_engine(path, plugins=[oracle], speculative_algorithm="oracle", **FEW) as engine:
        parameters = GREEDY | {"max_new_tokens": 24}
        results = engine.generate(input_ids=prompts, sampling_params=parameters)
        oracle.texts = [p + r["output_ids"] for p, r in zip(prompts, results, strict=True)]
        check_greedy(engine, Reference(path, device="cuda"), prompts, 24, tolerance=TOLERANCE)
        results = engine.generate(input_ids=prompts, sampling_params=parameters)
    assert min(count_drafts(results)) > 0


@pytest.mark.parametrize("name", ["EAGLE", "EAGLE3"])
def test_a_random_head_changes_nothing(sized, tmp_path, name):
    path = sized("llama")
    config = json.loads(Path(path, "config.json").read_text())
    config |= {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLM"]}
    config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 0, 0]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = FEW | {"speculative_draft_model_path": str(tmp_path), "speculative_algorithm": name}
    with open_engine(path, speculative_draft_load_format="dummy", **options) as engine:
        check_greedy(engine, Reference(path, device="cuda"), forest()[:8], 12, tolerance=TOLERANCE)
        assert engine.get_server_info()["internal_states"][0]["avg_spec_accept_length"] >= 1
