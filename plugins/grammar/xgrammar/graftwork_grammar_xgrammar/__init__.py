"""Grammars and JSON schemas, enforced by XGrammar."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import Capability, GrammarProvider, Provider, hookimpl
from graftwork_grammar_xgrammar.schemas import objection


@hookimpl
def graftwork_grammar_backends() -> Iterator[Provider]:
    yield GrammarProvider(
        "xgrammar",
        f"{__name__}.backend:XGrammarBackend",
        summary="Works out most of each mask while it compiles",
        check=lambda: None if find_spec("xgrammar") else "xgrammar is not installed",
        objection=objection,
        capabilities={Capability.ROLLBACK, Capability.TAG_FORMATS},
    )
