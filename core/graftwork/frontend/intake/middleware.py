"""Passes each prompt of a call through the middleware, in order."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from graftwork.api import EngineError, OverloadedError, RequestError
from graftwork.api.middleware import Caller, IncomingRequest, Middleware
from graftwork.frontend.intake.arguments import Arguments, PromptOptions
from graftwork.frontend.intake.checks import plain
from graftwork.registry import Entry

logger = logging.getLogger("graftwork")

_REWRITABLE = ("sampling_params", "logit_processors", "priority", "cache_salt", "metadata")


class Chain:
    def __init__(self, middleware: Mapping[Entry, Middleware]) -> None:
        self._middleware = middleware

    def rewrite(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`generate`'s parameters as the middleware leaves them, to be checked like any."""
        caller = Caller.current()
        if caller.is_probe:
            return given
        if given["input_embeds"] is not None:
            raise RequestError("Middleware can't read input_embeds. Send text or input_ids.")
        arguments = Arguments(given)
        pairs = zip(arguments.prompts, arguments.per_prompt(), strict=True)
        requests = [self._process(_incoming(*pair, caller)) for pair in pairs]

        def column(name: str) -> Any:
            values = [getattr(request, name) for request in requests]
            return values if arguments.is_batch else values[0]

        is_text = {isinstance(request.prompt, str) for request in requests}
        if len(is_text) > 1:
            raise EngineError("The middleware left a batch with both texts and ids as prompts.")
        prompts = {"prompt" if is_text.pop() else "input_ids": column("prompt")}
        others = {name: column(name) for name in _REWRITABLE}
        return {**given, "prompt": None, "input_ids": None, **prompts, **others}

    def _process(self, request: IncomingRequest) -> IncomingRequest:
        for entry, middleware in self._middleware.items():
            try:
                request = middleware.process(request)
                if not isinstance(request, IncomingRequest):
                    raise TypeError("process() must return an IncomingRequest.")
            except (RequestError, OverloadedError):
                raise
            except Exception as error:
                logger.exception("The %s has failed.", entry)
                # Its own message is for the operator: it may hold what no client should see.
                raise EngineError(f"The {entry} failed with {type(error).__name__}.") from error
        return request


def _incoming(prompt: Any, options: PromptOptions, caller: Caller) -> IncomingRequest:
    prompt = plain(prompt)
    if not (isinstance(prompt, str | list | tuple) and _is_whole(prompt)):
        raise RequestError("input_ids must be a list of integers, or a list of such lists.")
    if not isinstance(options.sampling_params, Mapping):
        raise RequestError("sampling_params must be a dict, or for a batch a list of dicts.")
    fields = {name: getattr(options, name) for name in _REWRITABLE}
    return IncomingRequest(prompt=prompt, rid=options.rid, headers=caller.headers, **fields)


def _is_whole(prompt: Sequence[Any]) -> bool:
    return isinstance(prompt, str) or all(hasattr(id_, "__index__") for id_ in prompt)
