"""Draft models and heads where the target is divided, or its KV comes back from the host."""

import pytest

from tests.support import deferred_ranks, logged_drafts
from tests.support.engines import GREEDY, platform_keywords
from tests.support.parity import branching_prompts, check_greedy
from tests.support.ranks import open_ranks
from tests.support.reference import Reference
from tests.support.speculation import PINNED, ReferenceHead, Spy, count_drafts
from tests.support.tiers import prompt, tiered_engine


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("EAGLE", {"tp_size": 2, "pp_size": 2, "enable_hierarchical_cache": True}),
        ("EAGLE3", {"tp_size": 1, "pp_size": 3}),
        ("EAGLE3", {"tp_size": 1, "pp_size": 2, "device": "deferred"}),
    ],
)
def test_a_head_drafts_as_its_reference(tame, head, name, layout, tmp_path, monkeypatch):
    check_drafts(tame, name, head(name).reference, head(name).path, layout, tmp_path, monkeypatch)


@pytest.mark.full
def test_a_head_reads_the_output_of_the_last_stage(tame, tmp_path, monkeypatch):
    reference = ReferenceHead(tame, third=True, taps=[1, 4, 6])
    reference.values["eagle_aux_hidden_state_layer_ids"] = reference.taps
    path, layout = reference.save(tmp_path), {"tp_size": 1, "pp_size": 2}
    check_drafts(tame, "EAGLE3", reference, path, layout, tmp_path, monkeypatch)


def check_drafts(tame, name, reference, path, layout, tmp_path, monkeypatch):
    monkeypatch.setenv(deferred_ranks.FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setenv(logged_drafts.FILE_VARIABLE, str(tmp_path / "drafts"))
    with open_ranks(
        tame,
        plugins=[logged_drafts.__name__, deferred_ranks.__name__],
        speculative_algorithm=f"logged_{name}",
        speculative_draft_model_path=path,
        **PINNED | layout,
    ) as engine:
        check_greedy(engine, Reference(tame), branching_prompts()[2:5], 12)
    seen = logged_drafts.read_drafts()
    assert len(seen) >= 6
    for text, drafts in seen:
        assert drafts == reference.draft(text, len(drafts))


@pytest.mark.full
@pytest.mark.parametrize("name", ["STANDALONE", "EAGLE"])
def test_stages_accept_and_reject_drafts(tame, draft_options, name):
    options = PINNED | draft_options(name) | {"speculative_algorithm": name}
    with open_ranks(tame, tp_size=1, pp_size=2, page_size=4, **options) as engine:
        metas = check_greedy(engine, Reference(tame), branching_prompts(), 20)
    assert all(count_drafts([{"meta_info": meta} for meta in metas]))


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
