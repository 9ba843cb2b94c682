"""Tool-call and reasoning parsers. Each model family is a row in a table."""

from collections.abc import Iterator, Mapping
from functools import partial

from graftwork.api import Provider, hookimpl
from graftwork_text_parsers.calls import TableToolParser
from graftwork_text_parsers.detection import REASONING_SIGNS, TOOL_SIGNS, Signs, detect
from graftwork_text_parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from graftwork_text_parsers.thinking import TableReasoningParser


@hookimpl
def graftwork_tool_parsers() -> Iterator[Provider]:
    for name, row in TOOL_FORMATS.items():
        target, handles = partial(TableToolParser, row), partial(_fits, TOOL_SIGNS, name)
        yield Provider(name, target, summary=row.models, aliases=row.aliases, handles=handles)


@hookimpl
def graftwork_reasoning_parsers() -> Iterator[Provider]:
    for name, row in REASONING_FORMATS.items():
        target, handles = partial(TableReasoningParser, row), partial(_fits, REASONING_SIGNS, name)
        yield Provider(name, target, summary=row.models, handles=handles)


def _fits(signs: Mapping[str, Signs], name: str, template: str) -> bool:
    return detect(signs, template) == name
