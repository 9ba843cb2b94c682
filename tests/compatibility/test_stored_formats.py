"""What earlier releases wrote still opens. `samples.py` wrote these files."""

import json
import shutil
from importlib import import_module

import pytest

from graftwork import CustomLogitProcessor
from tests.compatibility import held_weights
from tests.compatibility.samples import (
    PROMPT,
    STORED,
    configured,
    engine_with_pages_in,
    logprobs,
    run_batch,
    run_bench,
)
from tests.support.tiers import ask, close_to
from tools.public_surface import read
from tools.public_surface.current import FORMAT_VERSIONS


def each_version(name):
    versions = range(1, FORMAT_VERSIONS[name] + 1)
    return pytest.mark.parametrize("sample", [f"{name}-{n}" for n in versions], indirect=True)


@pytest.fixture
def sample(request, tmp_path):
    assert (STORED / request.param).exists(), "run `python -m tests.compatibility.samples`"
    return shutil.copytree(STORED / request.param, tmp_path / "sample")


def expected(sample):
    return json.loads((sample / "expected.json").read_text())


@each_version("sharded_state")
def test_a_sharded_state_gives_what_its_model_gave(sample):
    assert logprobs(sample) == pytest.approx(expected(sample), abs=1e-3)


@each_version("sharded_state")
def test_ranks_divide_the_weights_as_they_did(sample):
    found = logprobs(sample / "two-ranks", tp_size=2, in_process=False)
    assert found == pytest.approx(expected(sample), abs=1e-3)


@each_version("kv_page")
def test_stored_pages_are_found_and_right(sample):
    with engine_with_pages_in(sample) as engine:
        assert ask(engine, PROMPT) == (close_to(expected(sample)), (0, 0, len(PROMPT) - 1))


@each_version("batch_results")
def test_a_batch_resumes(sample):
    [done] = (sample / "out.jsonl").read_text().splitlines()
    assert run_batch(sample) == 0
    first, second = (sample / "out.jsonl").read_text().splitlines()
    assert first == done
    assert {json.loads(row)["custom_id"] for row in (first, second)} == {"a", "b"}


@each_version("bench_results")
def test_a_benchmark_adds_a_line_with_the_keys_of_the_old_one(sample):
    before = (sample / "runs.jsonl").read_text()
    assert run_bench(sample) == 0
    first, second = (sample / "runs.jsonl").read_text().splitlines(True)
    assert first == before
    old, new = json.loads(first), json.loads(second)
    assert old.keys() <= new.keys()
    assert old["settings"].keys() <= new["settings"].keys()


@pytest.mark.parametrize("sample", ["bench_results-1"], indirect=True)
def test_a_benchmark_leaves_a_later_releases_line_alone(sample):
    (sample / "runs.jsonl").write_text(later := '{"version": 999, "runs": []}\n')
    assert run_bench(sample) == 0
    first, second = (sample / "runs.jsonl").read_text().splitlines(True)
    assert (first, json.loads(second)["version"]) == (later, FORMAT_VERSIONS["bench_results"])


@each_version("config_file")
def test_a_config_file_means_what_it_did(sample):
    assert configured(sample) == expected(sample)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("graftwork.api.processors", "CustomLogitProcessor"),
        ("graftwork_sampling_torch.custom", "DisallowedTokensLogitsProcessor"),
        ("graftwork_sampling_torch.custom", "ThinkingBudgetLogitProcessor"),
        ("graftwork_sampling_torch.custom", "Qwen3ThinkingBudgetLogitProcessor"),
        ("graftwork_sampling_torch.custom", "DeepSeekR1ThinkingBudgetLogitProcessor"),
    ],
)
def test_classes_are_where_pickled_processors_look_for_them(module, name):
    """Clients keep what `to_str` gave them, and it names these private modules."""
    assert issubclass(getattr(import_module(module), name), CustomLogitProcessor)


@pytest.mark.parametrize("architecture", held_weights.ARCHITECTURES)
def test_weights_are_held_as_sharded_states_have_them(architecture, tmp_path):
    recorded = read(held_weights.SNAPSHOT)[architecture]
    assert held_weights.held_by(architecture, tmp_path) == recorded
