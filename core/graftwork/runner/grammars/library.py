"""Compiles grammars beside the step loop, and keeps the ones used last."""

import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from graftwork.api import ConfigurationError, RequestError, name_failure
from graftwork.api.grammar import Grammar, GrammarBackend, GrammarContext
from graftwork.registry import Setup
from graftwork.registry.grammars import grammar_backend
from graftwork.registry.settings import GrammarOptions
from graftwork.runner.grammars.guide import Compiled, Guide
from graftwork.runner.grammars.sandbox import Sandbox, build_backend, can_isolate, refusal
from graftwork.runner.grammars.vocabulary import Vocabulary
from graftwork.transport.commands import SetVocabulary
from graftwork.transport.messages import Ending, RequestSpec, sendable

logger = logging.getLogger("graftwork")

MAX_COMPILES_AT_ONCE = 8
_DEFAULT_WHITESPACE = 16
# A backend may keep far more in memory than it serializes.
_LEAST_SIZE = 2**20

Grammars = tuple[Grammar, ...]
"""Those of one request, which are compiled and kept together."""


@dataclass
class _Compile:
    future: Future[list[Compiled]]
    abandoned: threading.Event
    waiting: dict[str, RequestSpec] = field(default_factory=dict)


class GrammarLibrary:
    """A `Prerequisite` of the scheduler. Public methods belong to the step loop's thread."""

    vocabulary: Vocabulary
    backend: GrammarBackend

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._options = setup.get(GrammarOptions)
        self.entry = grammar_backend(setup)
        self._threads = ThreadPoolExecutor(MAX_COMPILES_AT_ONCE, "graftwork-grammar")
        self._sandbox: Sandbox | None = None
        self._compiles: dict[Grammars, _Compile] = {}
        self._finished = SimpleQueue[Grammars]()
        self._cache = OrderedDict[Grammars, list[Compiled]]()
        self._cached_bytes = 0
        self._live: dict[str, tuple[RequestSpec, list[Compiled]]] = {}
        """By request, so that no grammar in use is lost to eviction."""

    def set_vocabulary(self, command: SetVocabulary) -> None:
        options, self.vocabulary = self._options, Vocabulary(command)
        longest = options.constrained_json_max_whitespace_cnt
        if longest is None:
            longest = 0 if options.constrained_json_disable_any_whitespace else _DEFAULT_WHITESPACE
        self._context = GrammarContext(
            tokens=self.vocabulary.tokens,
            end_token_id=self.vocabulary.end_id,
            max_whitespace=longest,
            whitespace_pattern=options.constrained_json_whitespace_pattern,
        )
        if not self.entry:
            return
        if can_isolate(self._setup, self.entry):
            self._sandbox = Sandbox(self._setup, self.entry, self._context)
            if self._setup.named("grammar"):
                self._sandbox.start()
        # Importing a library holds the GIL for seconds, which running requests would feel.
        self.backend = build_backend(self._setup, self.entry, self._context)
        if options.constrained_json_whitespace_pattern is not None:
            trial = Grammar("json_schema", '{"type": "array", "items": {"const": 1}}')
            try:
                self._compile(trial, threading.Event())
            except RequestError as error:
                raise ConfigurationError(
                    f"constrained_json_whitespace_pattern can't be used. {error}"
                ) from None

    @property
    def busy(self) -> bool:
        return bool(self._compiles)

    def prepare(self, spec: RequestSpec) -> bool:
        if spec.guide is None:
            return True
        grammars = spec.guide.grammars
        if not grammars or grammars in self._cache:
            self._live[spec.id] = spec, self._cache.get(grammars, [])
            if grammars:
                self._cache.move_to_end(grammars)
            return True
        if grammars not in self._compiles:
            abandoned = threading.Event()
            future = self._threads.submit(self._compile_all, grammars, abandoned)
            self._compiles[grammars] = _Compile(future, abandoned)
            future.add_done_callback(lambda _: self._finished.put(grammars))
        self._compiles[grammars].waiting[spec.id] = spec
        return False

    def take_prepared(self) -> list[tuple[str, Ending | None]]:
        prepared: list[tuple[str, Ending | None]] = []
        while not self._finished.empty():
            grammars = self._finished.get()
            if (job := self._compiles.get(grammars)) and job.future.done():
                ending = self._settle(grammars, self._compiles.pop(grammars))
                prepared += ((request_id, ending) for request_id in job.waiting)
        return prepared

    def forget(self, spec: RequestSpec) -> None:
        self._live.pop(spec.id, None)
        if spec.guide and (job := self._compiles.get(spec.guide.grammars)):
            job.waiting.pop(spec.id, None)
            if not job.waiting:
                job.future.cancel()
                job.abandoned.set()
                del self._compiles[spec.guide.grammars]

    def new_guide(self, request_id: str) -> Guide:
        spec, compiled = self._live[request_id]
        assert spec.guide
        through = partial(Guide, spec.guide, spec.sampling.stop_token_ids)
        rival = through(compiled[1], self.vocabulary) if len(compiled) > 1 else None
        return through(compiled[0] if compiled else None, self.vocabulary, rival)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._sandbox:
            self._sandbox.close()

    def _settle(self, grammars: Grammars, job: _Compile) -> Ending | None:
        if isinstance(error := job.future.exception(), RequestError):
            return Ending("invalid", sendable(str(error)))
        if error:
            logger.error("The grammar backend has failed.", exc_info=error)
            message = f"The grammar failed with {name_failure(error)}: {error}"
            return Ending("error", sendable(message))
        compiled = self._cache[grammars] = job.future.result()
        self._live |= {spec.id: (spec, compiled) for spec in job.waiting.values()}
        self._cached_bytes += sum(each.size for each in compiled)
        while self._cached_bytes > self._options.grammar_cache_mb * 2**20:
            self._cached_bytes -= sum(each.size for each in self._cache.popitem(last=False)[1])
        return None

    def _compile_all(self, grammars: Grammars, abandoned: threading.Event) -> list[Compiled]:
        compiled = []
        for grammar in grammars:
            try:
                compiled.append(self._compile(grammar, abandoned))
            except RequestError as error:
                raise RequestError(f"{grammar.kind} can't be used. {error}") from None
        return compiled

    def _compile(self, grammar: Grammar, abandoned: threading.Event) -> Compiled:
        if self._sandbox:
            compiled = self._sandbox.compile(grammar, abandoned)
        else:
            try:
                compiled = self.backend.compile(grammar)
            except Exception as error:
                raise RequestError(refusal(error)) from None
        usable, size = self.vocabulary.usable_in(grammar.text), _LEAST_SIZE + len(compiled)
        return Compiled(self.backend.load(compiled), usable, size, grammar.kind != "structural_tag")
