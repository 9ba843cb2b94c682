"""Each pair of features gives the reference's answers, or is refused at start-up by name.

A run asserts that the features which it saw acting are exactly those that it turned on.
"""

import itertools
import random
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from graftwork.api import ConfigurationError
from tests.matrix.models import Models
from tests.matrix.runs import FEATURES, REFUSED, RUNS
from tests.matrix.traffic import Traffic
from tests.support import deferred_ranks
from tests.support.adapters import lora_paths
from tests.support.engines import GREEDY, state
from tests.support.parity import open_engine
from tests.support.processes import descendants
from tests.support.ranks import followers
from tests.support.speculation import PINNED

PAIRS = list(itertools.combinations(FEATURES, 2))
NUM_RUNNING = 4
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp)


def options_for(run, models):
    policy, algorithm = run.get("policy", "fcfs"), run.get("speculation")
    options = {
        "skip_tokenizer_init": False,
        "page_size": 4,
        "max_total_tokens": 144 if "images" in run else 112,
        "max_running_requests": NUM_RUNNING,
        "schedule_conservativeness": 0,
        "schedule_policy": "fcfs" if policy == "priority" else policy,
        "enable_priority_scheduling": policy == "priority",
        "disable_radix_cache": "cache" not in run,
        "chunked_prefill_size": 14 if "chunking" in run else -1,
        "grammar_backend": run.get("grammar", "none"),
        "enable_deterministic_inference": "determinism" in run,
        "tp_size": int(run.get("tp", 1)),
        "pp_size": int(run.get("pp", 1)),
        "random_seed": 0,
    }
    if "lora" in run:
        references = models.references(run.get("images"), run.get("quantization"))
        options |= {"lora_paths": lora_paths(references), "max_loras_per_batch": 2}
    if algorithm:
        options |= PINNED | {"speculative_algorithm": algorithm}
        if algorithm != "NGRAM":
            options["speculative_draft_model_path"] = models.drafter(algorithm)
    if "tier" in run:
        options |= {"enable_hierarchical_cache": True, "hicache_ratio": 16}
        options["hicache_write_policy"] = run["tier"]
    return options


@contextmanager
def open_run(run, models, folder):
    """Gives the engine, and a count of the steps launched before the last one's were read."""
    path, _ = models.checkpoint(run.get("images"), run.get("quantization"))
    options = options_for(run, models)
    platform = "deferred" if "overlap" in run else "cpu"
    if "tp" in run or "pp" in run:
        options |= {"in_process": False} | (deferred_ranks.KEYWORDS if "overlap" in run else {})
        platform = "cpu"
    with open_engine(path, platform, **options) as (engine, counters):

        def count_overlaps():
            if counters:
                return counters.overlapped_replays
            if "overlap" in run:  # A leader writes its counters only in a call to all its ranks.
                assert engine.update_weights_from_disk(path)[0]
            return sum(one["overlapped_replays"] for one in deferred_ranks.read_counters(folder))

        yield engine, count_overlaps


def splits_a_prompt(engine):
    before = state(engine)["num_steps"]
    engine.generate(input_ids=list(range(100, 140)), sampling_params={"max_new_tokens": 1})
    return state(engine)["num_steps"] > before + 1


def lets_late_requests_overtake(engine, run):
    """The last of four waves has all that any of the policies favours."""
    rng, count, late = random.Random(0), 4 * NUM_RUNNING, 3 * NUM_RUNNING
    known = rng.choices(range(256), k=4)
    engine.generate(input_ids=[*known, 0], sampling_params={"max_new_tokens": 1})
    prompts = [[*known * (index >= late), index] for index in range(count)]
    lengths = [GREEDY | {"max_new_tokens": 1 + (index >= late)} for index in range(count)]
    ranks = {"priority": list(range(count))} if run.get("policy") == "priority" else {}
    results = engine.generate(input_ids=prompts, sampling_params=lengths, **ranks)
    ends = [result["meta_info"]["e2e_latency"] for result in results]
    return min(ends[late:]) < max(ends[: 2 * NUM_RUNNING])


def repeats_to_the_bit(engine, traffic):
    def alone(case):
        assert engine.flush_cache().success
        return traffic.send([case])[0]["meta_info"]["output_token_logprobs"]

    return all(
        alone(case) == result["meta_info"]["output_token_logprobs"]
        for case, result in traffic.answered[::5]
    )


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("run", RUNS, ids=lambda run: "+".join(run))
def test_a_run_gives_the_references_answers(run, models, tmp_path, monkeypatch):
    monkeypatch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path))
    images, others = run.get("images"), descendants()
    references = models.references(images, run.get("quantization"))
    with open_run(run, models, tmp_path) as (engine, count_overlaps):
        overlaps_at_start = count_overlaps()
        traffic = Traffic(engine, run, references)
        cases = traffic.first_turns()
        traffic.send(list(map(traffic.second_turn, cases, traffic.send(cases))))
        effects = {feature: traffic.effects(feature) for feature in ("grammar", "lora", "images")}
        seen = dict.fromkeys(traffic.effects(), True) | {
            "chunking": splits_a_prompt(engine),
            "policy": lets_late_requests_overtake(engine, run),
            "overlap": count_overlaps() > overlaps_at_start,
            # Without the option, the bits may be equal by luck.
            "determinism": "determinism" in run and repeats_to_the_bit(engine, traffic),
            "grammar": traffic.differs_from(references, grammar=None),
            "lora": traffic.differs_from(references, lora=None),
            "images": traffic.differs_from(references, images=3),
            "quantization": traffic.differs_from(models.references(images, None)),
        }
        info, num_ranks = engine.get_server_info(), 1 + len(followers(descendants() - others))
        assert num_ranks == info["tp_size"] * info["pp_size"]
        seen |= {"tp": info["tp_size"] > 1, "pp": info["pp_size"] > 1}
    assert {feature for feature, acted in seen.items() if acted} == {*run, "retraction"}
    for feature in effects.keys() & run:
        assert effects[feature] >= run.keys() & {"cache", "tier", "speculation"}, feature


@pytest.mark.full
@pytest.mark.parametrize("pair", REFUSED, ids="+".join)
def test_a_refusal_names_the_pair(pair, models, tmp_path):
    run = dict.fromkeys(pair, "on")
    with pytest.raises(ConfigurationError, match=REFUSED[pair]), open_run(run, models, tmp_path):
        pass


def test_the_runs_have_each_pair_on_and_off_in_every_way():
    wanted = {(pair, on) for pair in PAIRS for on in itertools.product([False, True], repeat=2)}
    tried = {((a, b), (a in run, b in run)) for a, b in PAIRS for run in RUNS}
    tier_of_no_cache = ("cache", "tier"), (False, True)
    assert wanted - tried == {tier_of_no_cache, *((pair, (True, True)) for pair in REFUSED)}


@pytest.mark.parametrize("proposer", ["NGRAM", "STANDALONE", "EAGLE"])
def test_each_kind_of_proposer_meets_every_feature(proposer):
    runs = [run for run in RUNS if run.get("speculation", "").startswith(proposer)]
    assert set().union(*runs) == set(FEATURES)


def test_only_pairs_with_images_or_determinism_are_refused():
    assert all({"images", "determinism"}.intersection(pair) for pair in REFUSED)


def test_the_docs_list_the_refused_pairs():
    names = {"lora": "LoRA"}
    section = (DOCS / "combining.md").read_text().split("## Refused pairs")[1].split("\n## ")[0]
    listed = re.findall(r"^\| \[(.+?)\]\S+ \| \[(.+?)\]", section, re.MULTILINE)
    expected = ({names.get(name, name.capitalize()) for name in pair} for pair in REFUSED)
    assert sorted(map(sorted, listed)) == sorted(map(sorted, expected))
