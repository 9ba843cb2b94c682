"""The contracts for changing a request's logits before each draw."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from graftwork.api.providers import Context

if TYPE_CHECKING:
    from torch import Tensor

    from graftwork.api.hardware import Platform


@dataclass(frozen=True, kw_only=True)
class LogitRequest:
    """One request as one processor sees it. It is made anew when a retracted request restarts."""

    origin_input_ids: list[int]
    """The prompt, under SGLang's name for it. Read-only, as is `output_ids`."""
    output_ids: list[int]
    """Every token drawn so far."""
    custom_params: dict[str, Any] | None = None
    """As the caller sent them, unchecked."""
    state: dict[str, Any] = field(default_factory=dict)
    """The processor's own notes, for what it could work out again from the rest."""


@dataclass(frozen=True, kw_only=True)
class LogitBatch:
    logits: Tensor
    """float32 `[requests, vocab]`, after penalties and bias and before temperature."""
    requests: Sequence[LogitRequest]


@dataclass(frozen=True, kw_only=True)
class LogitProcessorContext(Context):
    platform: Platform
    vocab_size: int


class LogitProcessor(ABC):
    """Built when a request first names it, and shared by all that do."""

    def __init__(self, context: LogitProcessorContext) -> None:
        self.context = context

    @abstractmethod
    def process(self, batch: LogitBatch) -> Tensor:
        """Return the new logits, which may be `batch.logits` changed in place.

        A row depends on its own request alone, has no NaN, and leaves a token above minus infinity.
        Raise `RequestError` for bad `custom_params`, before any of them indexes the device. After
        any exception, each request is tried again alone, and those that fail again are ended.
        """


class CustomLogitProcessor(ABC):
    """A processor that travels with a request, as SGLang's does. It is built with no arguments."""

    @abstractmethod
    def __call__(
        self, logits: Tensor, custom_param_list: list[dict[str, Any] | None] | None = None
    ) -> Tensor:
        """Return the new `[requests, vocab]` logits.

        The list has each request's `custom_params`, or None. Each dict also has the request's
        `LogitRequest` under `"__req__"`.
        """

    @classmethod
    def to_str(cls) -> str:
        """The value for `custom_logit_processor`."""
        import dill  # type: ignore[import-untyped]

        # `recurse` brings along the globals that a class from a script or a notebook uses.
        return json.dumps({"callable": dill.dumps(cls, recurse=True).hex()})

    @classmethod
    def from_str(cls, text: str) -> CustomLogitProcessor:
        """Build what `to_str` described. This runs whatever code the text's author chose."""
        import dill

        processor: CustomLogitProcessor = dill.loads(bytes.fromhex(json.loads(text)["callable"]))()
        return processor
