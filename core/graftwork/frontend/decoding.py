"""Turns the loop's reports on one request into text, logprob entries and a finish reason."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from graftwork.api import Detokenizer, TextDelta, TextRequest, Tokenizer
from graftwork.frontend.parsers import ThinkingCount
from graftwork.transport.messages import DraftTally, Ending, LogprobSpec, Progress, TokenLogprobs

Entry = tuple[float | None, int, str | None]


class Piece(Struct):
    """What a request has gained, cut at its stop."""

    text: str | None
    token_ids: list[int]
    lists: dict[str, list[Any]]
    """Logprobs and hidden states, by key of `meta_info`."""
    cached_tokens: int
    num_retractions: int
    finish_reason: dict[str, Any] | None
    draft_tally: DraftTally | None = None
    cached_details: dict[str, int] | None = None
    reasoning_tokens: int = 0
    """So far."""


class OutputText:
    """A text stream that also leaves out a stop token."""

    def __init__(self, tokenizer: Tokenizer, detokenizer: Detokenizer, request: TextRequest):
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._request = request
        self._stream = detokenizer.open(request)
        self._length = 0

    def push(self, earlier: list[int], new: list[int], ending: Ending | None) -> TextDelta:
        if ending and ending.reason == "stop" and not self._request.keep_stop:
            delta = self._stop_string_within(earlier, new) or self._finish_before_last(new)
        else:
            delta = self._stream.push(new, final=ending is not None)
        if not isinstance(delta.text, str):
            raise TypeError(f"push() must give text, not {type(delta.text).__name__}.")
        self._length += len(delta.text)
        return delta

    def _finish_before_last(self, new: list[int]) -> TextDelta:
        delta = self._stream.push(new[:-1], final=True)
        return delta if delta.matched is not None else TextDelta(delta.text, len(new))

    def _stop_string_within(self, earlier: list[int], new: list[int]) -> TextDelta | None:
        """A stop string wins over the stop token that completes it. Only a second stream can tell,
        since the first could not take the token's text back."""
        request = self._request
        if not (request.stop or request.stop_regex):
            return None
        if not self._tokenizer.decode(new[-1:], skip_special_tokens=request.skip_special_tokens):
            return None
        whole = self._detokenizer.open(request).push(earlier + new, final=True)
        if whole.matched is None:
            return None
        return TextDelta(whole.text[self._length :], whole.num_tokens - len(earlier), whole.matched)


class LogprobTable:
    """Lays scores out as `meta_info` has them. `prompt_ids` are those that it is to list."""

    def __init__(
        self, spec: LogprobSpec, prompt_ids: Sequence[int], tokenizer: Tokenizer | None
    ) -> None:
        self._spec = spec
        self._prompt_ids = prompt_ids
        self._tokenizer = tokenizer

    def rows(self, progress: Progress, num_tokens: int) -> dict[str, list[Any]]:
        prompt_ids, self._prompt_ids = self._prompt_ids, ()
        # The first listed token has no score, and an early abort leaves the rest without one.
        inputs = zip(prompt_ids, [None, *progress.prompt_logprobs], strict=False)
        outputs = zip(progress.token_ids[:num_tokens], progress.logprobs, strict=False)
        return self._columns("input", list(inputs)) | self._columns("output", list(outputs))

    def _columns(
        self, side: str, scored: Sequence[tuple[int, TokenLogprobs | None]]
    ) -> dict[str, list[Any]]:
        chosen = self._spec.token_ids
        own = self._entries((scores.logprob if scores else None, id_) for id_, scores in scored)
        columns: dict[str, list[Any]] = {f"{side}_token_logprobs": own}
        if self._spec.num_top:
            columns[f"{side}_top_logprobs"] = [s and self._entries(s.top) for _, s in scored]
        if chosen:
            columns[f"{side}_token_ids_logprobs"] = [
                s and self._entries(zip(s.chosen, chosen, strict=True)) for _, s in scored
            ]
        return columns

    def _entries(self, pairs: Iterable[tuple[float | None, int]]) -> list[Entry]:
        if self._tokenizer is None:
            return [(logprob, id_, None) for logprob, id_ in pairs]
        decode = self._tokenizer.decode
        return [(logprob, id_, decode([id_], skip_special_tokens=False)) for logprob, id_ in pairs]


class HiddenTable:
    """Lays hidden states out as SGLang does: one item for each output token, which it led to.

    The first item is the whole prompt's `[tokens][hidden]`, and each later one is `[hidden]`.
    """

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length

    def rows(self, progress: Progress, num_tokens: int) -> list[Any]:
        states = [array("f", state).tolist() for state in progress.hidden_states]
        length, self._prompt_length = self._prompt_length, 0
        if length and states:
            return [states[:length], *states[length:]][: max(1, num_tokens)]
        return states[:num_tokens]


class Decoder:
    """Belongs to the thread that reads the link."""

    def __init__(
        self,
        text: OutputText | None,
        table: LogprobTable | None,
        hidden: HiddenTable | None,
        ignored_eos: frozenset[int],
        thinking: ThinkingCount | None = None,
    ) -> None:
        self._text = text
        self._table = table
        self._hidden = hidden
        self._ignored_eos = ignored_eos
        self._thinking = thinking
        self._output: list[int] = []

    def decode(self, progress: Progress) -> Piece:
        ids, ending = progress.token_ids, progress.ending
        text = matched = None
        if self._text:
            delta = self._text.push(self._output, ids, ending)
            text, matched, ids = delta.text, delta.matched, ids[: delta.num_tokens]
        self._output += ids
        lists = self._table.rows(progress, len(ids)) if self._table else {}
        if self._hidden:
            lists["hidden_states"] = self._hidden.rows(progress, len(ids))
        return Piece(
            text,
            ids,
            lists,
            progress.cached_tokens,
            progress.num_retractions,
            self._finish_reason(ending, matched),
            progress.draft_tally,
            progress.cached_details,
            self._thinking.after(ids) if self._thinking else 0,
        )

    def _finish_reason(self, ending: Ending | None, matched: str | None) -> dict[str, Any] | None:
        if matched is not None:
            return {"type": "stop", "matched": matched}
        if ending is None:
            return None
        if ending.reason == "stop":
            return {"type": "stop", "matched": self._output[-1]}
        if ending.reason == "length":
            passed = self._ignored_eos.intersection(self._output)
            ignored = {"position": min(map(self._output.index, passed))} if passed else None
            return {"type": "length", "length": len(self._output), "ignored_stop": ignored}
        message = ending.message or "The request was aborted."
        return {"type": "abort", "message": message, "status_code": None, "err_type": None}
