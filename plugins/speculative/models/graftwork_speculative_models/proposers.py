"""Core runs a draft checkpoint. These say which one, and what it holds."""

from collections.abc import Callable
from functools import partial

from graftwork.api import (
    ConfigurationError,
    DraftCheckpoint,
    DraftHead,
    ModelContext,
    Proposer,
    ProposerContext,
)
from graftwork_speculative_models import DraftModelOptions
from graftwork_speculative_models.heads import Eagle, Eagle3


def standalone(context: ProposerContext) -> Proposer:
    return _load(context, None)


def eagle(context: ProposerContext) -> Proposer:
    return _load(context, partial(Eagle, target=context.target))


def eagle3(context: ProposerContext) -> Proposer:
    return _load(context, partial(Eagle3, target=context.target))


def _load(context: ProposerContext, head: Callable[[ModelContext], DraftHead] | None) -> Proposer:
    options: DraftModelOptions = context.options
    if not options.speculative_draft_model_path:
        raise ConfigurationError(
            "This speculative_algorithm needs speculative_draft_model_path. Prediction layers "
            "inside the target's own checkpoint aren't read. NGRAM needs no draft model."
        )
    return context.load(
        DraftCheckpoint(
            path=options.speculative_draft_model_path,
            revision=options.speculative_draft_model_revision,
            load_format=options.speculative_draft_load_format,
            head=head,
        )
    )
