"""What the built-in logit processors do to one request's `[vocab]` logits, in place."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from graftwork.api import LogitRequest, RequestError


class Markers(NamedTuple):
    """The ids that open and close thinking, and of the newline that comes before the close."""

    start: int
    end: int
    newline: int


QWEN3 = Markers(151667, 151668, 198)
DEEPSEEK_R1 = Markers(128798, 128799, 201)


def ban_tokens(
    logits: Tensor, request: LogitRequest, upload: Callable[[NDArray[Any]], Tensor]
) -> None:
    if "banned" not in request.state:
        banned = _param(request, "token_ids", list[int], "a list of token ids")
        _check_ids("token_ids", banned, len(logits))
        if len(set(banned)) == len(logits):
            raise RequestError("token_ids bans the whole vocabulary.")
        request.state["banned"] = upload(np.array(banned, np.int64))
    logits.index_fill_(0, request.state["banned"], -torch.inf)


def limit_thinking(logits: Tensor, request: LogitRequest, markers: Markers | None) -> None:
    """Force a newline and then the closing marker. No budget, or a negative one, is no limit."""
    if "thinking" not in request.state:
        budget = _param(request, "thinking_budget", int | None, "an integer")
        if markers is None:
            triple = Annotated[list[int], msgspec.Meta(min_length=3, max_length=3)]
            wanted = "the ids that open and close thinking, and a newline's"
            markers = Markers(*_param(request, "thinking_token_ids", triple, wanted))
        _check_ids("The thinking markers", list(markers), len(logits))
        request.state["thinking"] = _Thinking(markers, budget, request.origin_input_ids)
    if (forced := request.state["thinking"].forced_after(request.output_ids)) is not None:
        logits.fill_(-torch.inf)[forced].fill_(0)


class _Thinking:
    """Follows the latest block, as a conversation's earlier turns may hold closed ones."""

    def __init__(self, markers: Markers, budget: int | None, prompt_ids: list[int]) -> None:
        self._markers = markers
        self._budget = -1 if budget is None else budget
        self._spent: int | None = None
        self._num_read = 0
        self._read(prompt_ids)

    def forced_after(self, output_ids: list[int]) -> int | None:
        self._read(output_ids[self._num_read :])
        self._num_read = len(output_ids)
        if self._spent is None or not 0 <= self._budget <= self._spent:
            return None
        _, end, newline = self._markers
        return end if output_ids[-1:] == [newline] else newline

    def _read(self, token_ids: list[int]) -> None:
        start, end, _ = self._markers
        for token_id in token_ids:
            if token_id == end:
                self._spent = None
            elif self._spent is not None:
                self._spent += 1
            elif token_id == start:
                self._spent = 0


def _param(request: LogitRequest, name: str, kind: Any, wanted: str) -> Any:
    try:
        return msgspec.convert((request.custom_params or {}).get(name), kind)
    except msgspec.ValidationError:
        raise RequestError(f"{name} in custom_params must be {wanted}.") from None


def _check_ids(name: str, token_ids: list[int], vocab_size: int) -> None:
    if not all(0 <= token_id < vocab_size for token_id in token_ids):
        raise RequestError(f"{name} must be ids from 0 to {vocab_size - 1} for this model.")
