"""Draft models and heads where the target is divided, or its KV comes back from the host."""

import pytest

from tests.support import deferred_ranks
from tests.support.engines import GREEDY, platform_keywords, small_engine
from tests.support.parity import branching_prompts, check_greedy
from tests.support.ranks import open_ranks
from tests.support.reference import Reference
from tests.support.speculation import PINNED, Spy, count_drafts
from tests.support.tiers import prompt, tiered_engine


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("EAGLE", {"tp_size": 2}),
        ("EAGLE3", {"tp_size": 1, "pp_size": 3}),
        ("EAGLE", {"tp_size": 2, "pp_size": 2, "enable_hierarchical_cache": True}),
        ("STANDALONE", {"tp_size": 1, "pp_size": 2} | deferred_ranks.KEYWORDS),
        ("EAGLE3", {"tp_size": 1, "pp_size": 2} | deferred_ranks.KEYWORDS),
    ],
)
def test_ranks_draft_as_one_does(tame, draft_options, name, layout, tmp_path, monkeypatch):
    monkeypatch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path))
    options = PINNED | draft_options(name) | {"speculative_algorithm": name}
    sampling = GREEDY | {"max_new_tokens": 40}
    with small_engine(tame, dtype="float32", **options) as engine:
        expected = engine.generate(None, sampling, prompt(0))
    with open_ranks(tame, **options | layout) as engine:
        result = engine.generate(None, sampling, prompt(0))
        check_greedy(engine, Reference(tame), branching_prompts(), 12)
    assert result["output_ids"] == expected["output_ids"]
    # With overlap, drafts start a token later.
    accepted, _ = count_drafts([expected])
    assert count_drafts([result])[0] == pytest.approx(accepted, abs=2)
    assert accepted > 8


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        ("STANDALONE", "cpu"),
        pytest.param("EAGLE", "cpu", marks=pytest.mark.full),
        pytest.param("EAGLE3", "deferred", marks=pytest.mark.full),
    ],
)
def test_a_prefix_from_the_host_gets_the_same_drafts(tame, draft_options, name, platform):
    spy, runs = Spy(name), []
    options = PINNED | draft_options(name) | {"speculative_algorithm": "spy", "dtype": "float32"}
    keywords = platform_keywords(platform)
    keywords["plugins"] = [*keywords.get("plugins", ()), spy]
    with tiered_engine(tame, **options | keywords) as engine:
        for _ in range(2):
            spy.seen.clear()
            result = engine.generate(None, GREEDY, prompt(0))
            runs.append((result["output_ids"], spy.seen.copy()))
            # It drafts, so that the pages hold another prompt's draft KV.
            engine.generate(None, GREEDY, prompt(1, 56))
    assert result["meta_info"]["cached_tokens_details"]["host"] == 48
    assert runs[0][1]
    assert runs[0] == runs[1]
