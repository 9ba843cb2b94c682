"""One request's way through its thinking, and then its grammar."""

from collections.abc import Callable
from dataclasses import dataclass

from graftwork.api.grammar import Matcher
from graftwork.runner.grammars.vocabulary import Mask, Vocabulary, allow, allows, ban
from graftwork.transport.messages import GuideSpec


@dataclass(frozen=True)
class Compiled:
    new_matcher: Callable[[], Matcher]
    usable: Mask
    size: int
    """About the bytes that it takes."""
    is_answer: bool = True
    """If not, it is for calls, which no answer marker precedes."""


class Guide:
    """Until a start marker is whole or broken off, its tokens also count as the answer's."""

    def __init__(
        self,
        spec: GuideSpec,
        stop_ids: frozenset[int],
        compiled: Compiled | None,
        vocabulary: Vocabulary,
        rival: "Guide | None" = None,
    ) -> None:
        self.rival = rival
        """The guide through another grammar, for as long as the tokens fit both."""
        self._spec = spec
        self._stop_ids = stop_ids
        self._compiled = compiled
        self._vocabulary = vocabulary
        self._num_tokens = 0
        self.has_ended = False
        thinking = spec.thinking
        self._opening: tuple[int, ...] = thinking.start_ids if thinking else ()
        """What is left of the start marker, while the model may still be writing it."""
        self._begun = 0
        """The bytes of the end marker that the thoughts end with."""
        self._start_answer()
        if thinking and not self._opening:
            self._start_thinking()

    @property
    def matcher(self) -> Matcher | None:
        """What must fill the next mask ahead of `finish_mask`."""
        return None if self._thoughts is not None or self._forced else self._matcher

    @property
    def is_free(self) -> bool:
        """Whether the next token needs no mask."""
        return not (self._compiled or self._forced)

    def finish_mask(self, mask: Mask) -> None:
        if self._forced or not (self._matcher or self._thoughts is not None):
            mask[:] = 0
            allow(mask, self._forced[:1])
        elif self._thoughts is not None:
            assert self._spec.thinking
            mask[:] = self._vocabulary.overshoots(self._spec.thinking.end_marker)[self._begun]
            ban(mask, self._stop_ids)
        else:
            assert self._compiled
            mask &= self._compiled.usable
            is_early = self._num_tokens < self._spec.min_new_tokens
            is_complete = allows(mask, self._vocabulary.end_id)
            if is_early:
                ban(mask, self._stop_ids)
            if is_complete and not (is_early and mask.any()):
                allow(mask, self._stop_ids)
        if self._opening:
            allow(mask, self._opening[:1])

    def after(self, token_id: int) -> "Guide | None":
        """Take a token, and give the guide for the next. None if it wasn't allowed."""
        self.rival = self.rival and self.rival.after(token_id)
        return self if self._advance(token_id) else self.rival

    def _advance(self, token_id: int) -> bool:
        self._num_tokens += 1
        if self._opening:
            if token_id == self._opening[0]:
                self._open(token_id)
                return True
            self._opening = ()
        if self._thoughts is not None:
            self._think(token_id)
            return True
        return self._answer(token_id)

    def _start_answer(self) -> None:
        self._thoughts: int | None = None
        """How many tokens it has thought for, while it is thinking."""
        thinking, compiled = self._spec.thinking, self._compiled
        self._forced = thinking.answer_ids if thinking and compiled and compiled.is_answer else ()
        self._matcher = compiled.new_matcher() if compiled else None

    def _start_thinking(self) -> None:
        assert self._spec.thinking
        self._thoughts, self._matcher = 0, None
        self._forced = self._spec.thinking.end_ids if self._spec.thinking.budget == 0 else ()

    def _open(self, token_id: int) -> None:
        self._opening = self._opening[1:]
        if not self._opening:
            self._start_thinking()
        elif not self._answer(token_id):
            self._forced, self._matcher = (), None

    def _think(self, token_id: int) -> None:
        thinking = self._spec.thinking
        assert thinking
        assert self._thoughts is not None
        marker = thinking.end_marker
        tail = marker[: self._begun] + self._vocabulary.tokens[token_id]
        self._thoughts += 1
        if marker in tail or self._forced == (token_id,):
            self._start_answer()
            return
        lengths = range(min(len(marker) - 1, len(tail)), 0, -1)
        self._begun = next((n for n in lengths if tail.endswith(marker[:n])), 0)
        self._forced = thinking.end_ids if self._thoughts == thinking.budget else self._forced[1:]

    def _answer(self, token_id: int) -> bool:
        if self._forced:
            expected, self._forced = self._forced[0], self._forced[1:]
            return token_id == expected
        if self._matcher is None:
            return self._compiled is None
        if token_id not in self._stop_ids:
            return self._matcher.advance(token_id)
        # Where the grammar allows a stop token as text, it cuts the answer as a stop string does.
        self.has_ended = True
        probe = self._vocabulary.empty_mask()
        self._matcher.fill_mask(probe)
        is_text = token_id != self._vocabulary.end_id and allows(probe, token_id)
        return is_text or self._matcher.advance(self._vocabulary.end_id)
