"""Regular expressions and JSON schemas, enforced by Outlines."""

from collections.abc import Iterator
from importlib.util import find_spec

from graftwork.api import Capability, GrammarProvider, Provider, hookimpl
from graftwork_grammar_outlines.schemas import objection


@hookimpl
def graftwork_grammar_backends() -> Iterator[Provider]:
    yield GrammarProvider(
        "outlines",
        f"{__name__}.backend:OutlinesBackend",
        summary="Finite automata: regular expressions, and schemas without recursion",
        check=lambda: None if find_spec("outlines_core") else "outlines-core is not installed",
        objection=objection,
        capabilities={Capability.ROLLBACK, Capability.WHITESPACE_PATTERNS},
    )
