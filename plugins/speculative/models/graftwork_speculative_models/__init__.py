"""Drafts from a small model, or from an EAGLE head."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import Capability, Provider, hookimpl, option


@dataclass(frozen=True)
class DraftModelOptions:
    """Speculation by STANDALONE, EAGLE and EAGLE3."""

    speculative_draft_model_path: str | None = option(
        None, "The draft checkpoint's directory or Hub id.", aliases=("speculative_draft_model",)
    )
    speculative_draft_model_revision: str | None = option(None, "Its Hub branch, tag or commit.")
    speculative_draft_load_format: str | None = option(None, "Its loader. Default: load_format.")


@hookimpl
def graftwork_proposers() -> Iterator[Provider]:
    yield _provider("STANDALONE", "A smaller model with the same tokenizer")
    yield _provider("EAGLE", "An EAGLE or EAGLE-2 head, on the final hidden states", "NEXTN")
    yield _provider("EAGLE3", "An EAGLE-3 head, on the hidden states of three layers")


def _provider(name: str, summary: str, *also: str) -> Provider:
    return Provider(
        name,
        f"graftwork_speculative_models.proposers:{name.lower()}",
        summary=summary,
        aliases=(*also, *(spelling.lower() for spelling in (name, *also))),
        options=DraftModelOptions,
        capabilities={Capability.DRAFT_HEAD} if name.startswith("EAGLE") else (),
    )
