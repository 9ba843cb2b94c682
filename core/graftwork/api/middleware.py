"""The contract for middleware, which inspects, rewrites or refuses a request before all else."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from graftwork.api.providers import Context
from graftwork.api.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Caller:
    """On whose behalf the engine is called. The server makes one for each HTTP request."""

    headers: Mapping[str, str] = field(default_factory=dict)
    """By lower-case name. They may hold keys, so never log them whole."""
    is_probe: bool = False
    """A health check or a warm-up, which middleware and observers don't see."""
    is_remote: bool = False
    """It has come over the network, so this machine's files are not its own."""

    @staticmethod
    def current() -> "Caller":
        return _CALLER.get(_NOBODY)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Be the caller in this block, and in the tasks that it starts."""
        token = _CALLER.set(self)
        try:
            yield
        finally:
            _CALLER.reset(token)


_CALLER: ContextVar[Caller] = ContextVar("graftwork_caller")
_NOBODY = Caller()


@dataclass(frozen=True, kw_only=True)
class MiddlewareContext(Context):
    tokenizer: Tokenizer | None = None
    """None under `skip_tokenizer_init`."""
    is_embedding: bool = False
    """The engine encodes, so sampling parameters and logit processors have no effect."""


@dataclass(frozen=True, kw_only=True)
class IncomingRequest:
    """One prompt of a call, or one text of a pair. Its ids and parameters are not yet checked."""

    prompt: str | Sequence[int]
    """A chat arrives as the ids of its rendered template."""
    sampling_params: Mapping[str, Any] = field(default_factory=dict)
    """Only those that were given."""
    logit_processors: Sequence[str] = ()
    priority: int | None = None
    cache_salt: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """JSON data, which scheduling policies and observers see."""
    rid: str = ""
    """As the caller gave it, if at all. Changes to this and to `headers` go no further."""
    headers: Mapping[str, str] = field(default_factory=dict)


class Middleware(ABC):
    """Called from many threads at once, never on an event loop. Blocking delays only that call."""

    def __init__(self, context: MiddlewareContext) -> None:
        self.context = context

    @abstractmethod
    def process(self, request: IncomingRequest) -> IncomingRequest:
        """Return `request`, or a copy from `dataclasses.replace`. Change nothing in place.

        Raise `RequestError` or `OverloadedError` to refuse the whole call. Anything else fails it
        with an `EngineError` that names this provider.
        """
