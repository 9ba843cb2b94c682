import functools
from types import SimpleNamespace

import pytest

from tests.support.speculation import ReferenceHead, write_near_copy, write_tame_target


@pytest.fixture(scope="session")
def tame(tmp_path_factory):
    return write_tame_target(tmp_path_factory.mktemp("tame"))


@pytest.fixture(scope="session")
def head(tmp_path_factory, tame):
    """Maps EAGLE or EAGLE3 to a briefly trained head of `tame`, and its state before that."""

    @functools.cache
    def train(name):
        reference = ReferenceHead(tame, third=name == "EAGLE3")
        untrained = reference.save(tmp_path_factory.mktemp("untrained"))
        reference.fit(steps=80)
        path = reference.save(tmp_path_factory.mktemp("trained"))
        return SimpleNamespace(reference=reference, path=path, untrained=untrained)

    return train


@pytest.fixture(scope="session")
def draft_options(tmp_path_factory, tame, head):
    """Maps a proposer to the options with which it drafts for `tame`."""

    @functools.cache
    def options(name):
        if name == "NGRAM":
            return {"speculative_ngram_min_match_window_size": 1}
        if name == "STANDALONE":
            path = write_near_copy(tmp_path_factory.mktemp("draft"), tame, noise=0.1)
            return {"speculative_draft_model_path": path}
        return {"speculative_draft_model_path": head(name).path}

    return options
