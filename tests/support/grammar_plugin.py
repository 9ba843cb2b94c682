"""A grammar backend that misbehaves on cue, and otherwise is llguidance."""

import os
import time
from pathlib import Path

from graftwork.api import Provider, hookimpl
from graftwork.api.grammar import Grammar, GrammarBackend, Matcher


@hookimpl
def graftwork_grammar_backends():
    yield Provider("moody", Moody)


class Moody(GrammarBackend):
    """A regex is a cue. `wait:PATH` logs its compile in PATH.log, and ends once PATH exists."""

    def __init__(self, context):
        super().__init__(context)
        self._real = context.build("llguidance")

    def compile(self, grammar):
        cue, _, path = grammar.text.partition(":")
        if cue == "crash":
            os.abort()
        if cue == "hoard":
            bytearray(2**33)
        if cue == "wait":
            with open(f"{path}.log", "a") as log:
                log.write(f"compiled by {os.getpid()}\n")
            while not Path(path).exists():
                time.sleep(0.01)
        if cue in ("raise", "dawdle"):
            return cue.encode()
        return self._real.compile(Grammar("regex", cue))

    def load(self, compiled):
        if compiled in (b"raise", b"dawdle"):
            return lambda: _BadMatcher(compiled)
        return self._real.load(compiled)


class _BadMatcher(Matcher):
    def __init__(self, cue):
        self._cue = cue

    def fill_mask(self, mask):
        if self._cue == b"raise":
            raise RuntimeError("no mask today")
        started = time.thread_time()
        while time.thread_time() - started < 0.3:
            mask[:] = -1

    def advance(self, token_id):
        return True
