"""The suite for a `Middleware`."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import msgspec
import pytest

from graftwork.api import OverloadedError, RequestError
from graftwork.api.middleware import IncomingRequest, Middleware, MiddlewareContext
from graftwork.testing.base import Contract


class MiddlewareContract(Contract):
    kind = "middleware"
    examples: ClassVar[Sequence[IncomingRequest]] = (
        IncomingRequest(prompt="Hello"),
        IncomingRequest(prompt=[5, 6, 7], sampling_params={"max_new_tokens": 8}),
    )
    """Requests that it lets through. Give some that it rewrites, if it does."""

    @pytest.fixture
    def middleware(self) -> Middleware:
        """A new one."""
        middleware: Middleware = self.build(MiddlewareContext())
        return middleware

    def process(self, middleware: Middleware, request: IncomingRequest) -> None:
        given = deepcopy(request)
        result = middleware.process(given)
        assert given == request, "The prompts of a batch share their values: change only a copy."
        assert isinstance(result, IncomingRequest)
        assert isinstance(result.prompt, str | list | tuple)
        msgspec.json.encode(dict(result.metadata))

    def test_examples_pass_from_many_threads(self, middleware: Middleware) -> None:
        with ThreadPoolExecutor(4) as pool:
            for done in [pool.submit(self.process, middleware, r) for r in self.examples]:
                done.result()

    @pytest.mark.parametrize("value", [None, "", "{\n", -1, 2**62, [[0]], {}], ids=repr)
    def test_bad_values_are_refused_or_harmless(self, middleware: Middleware, value: Any) -> None:
        for example in self.examples:
            names = (*example.sampling_params, "max_new_tokens", "temperature")
            for spoilt in (
                replace(example, prompt=example.prompt[:0]),
                replace(example, sampling_params=dict.fromkeys(names, value)),
                replace(example, metadata=dict.fromkeys(example.metadata, value)),
                replace(example, headers=dict.fromkeys(example.headers, str(value))),
                replace(example, headers={}, metadata={}),
            ):
                with suppress(RequestError, OverloadedError):
                    self.process(middleware, spoilt)
