"""Runs the logit processors that requests name or bring. A failure ends only its own requests."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

import msgspec
import numpy as np
import torch
from torch import Tensor

from graftwork.api import (
    CustomLogitProcessor,
    Download,
    LogitBatch,
    LogitProcessor,
    LogitRequest,
    Platform,
    RequestError,
)
from graftwork.scheduler.plan import Admission
from graftwork.transport.messages import Ending, sendable

logger = logging.getLogger("graftwork")

_CUSTOM_CLASSES_KEPT = 64
# Stands for infinity, and stays finite after division by the lowest temperature.
_MAX_LOGIT = 1e30


@dataclass(frozen=True, eq=False)
class _Processor:
    name: str
    process: Callable[[LogitBatch], Tensor]


@dataclass
class _Chain:
    """One request's processors in order, or why they can't be built."""

    output_ids: list[int]
    links: list[tuple[_Processor, LogitRequest]] = field(default_factory=list)
    failure: Ending | None = None


@dataclass
class Verdicts:
    """Which requests of a step have failed, by index in its logits."""

    failures: dict[int, Ending] = field(default_factory=dict)
    peaks: list[tuple[str, list[int], Download]] = field(default_factory=list)
    """For each call of a processor: its name, the indices, and the largest logit of each."""

    def wait(self) -> dict[int, Ending]:
        for name, indices, peaks in self.peaks:
            for index, peak in zip(indices, peaks.wait(), strict=True):
                if not np.isfinite(peak):
                    problem = "returned NaN" if np.isnan(peak) else "left no token to draw"
                    message = f"The logit processor {name} {problem}."
                    self.failures.setdefault(index, Ending("error", message))
        return self.failures


class Processors:
    """A step is sampled after the one before is committed, so the host knows every token."""

    def __init__(self, platform: Platform, build: Callable[[str], LogitProcessor]) -> None:
        self._platform = platform
        self._named = cache(lambda name: _Processor(name, build(name).process))
        self._custom = lru_cache(_CUSTOM_CLASSES_KEPT)(_load_custom)
        self._by_row: dict[int, _Chain] = {}

    def __contains__(self, row: int) -> bool:
        return row in self._by_row

    def admit(self, admission: Admission) -> None:
        self._by_row.pop(admission.row, None)
        if not (spec := admission.processors):
            return
        chain = self._by_row[admission.row] = _Chain(list(admission.output_ids))
        prompt_ids = array("i", admission.prompt_ids).tolist()
        for name in [*spec.names, None] if spec.custom else spec.names:
            try:
                processor = self._named(name) if name else self._custom(spec.custom)
            except (Exception, SystemExit) as error:
                chain.failure = _failure(name or "in custom_logit_processor", error)
                return
            request = LogitRequest(
                origin_input_ids=prompt_ids,
                output_ids=chain.output_ids,
                custom_params=msgspec.msgpack.decode(spec.params),
            )
            chain.links.append((processor, request))

    def observe(self, rows: Sequence[int], token_ids: Sequence[int]) -> None:
        for row, token_id in zip(rows, token_ids, strict=True):
            if chain := self._by_row.get(row):
                chain.output_ids.append(token_id)

    def apply(self, logits: Tensor, rows: Sequence[int]) -> Verdicts | None:
        if not self._by_row:
            return None
        chains = {i: self._by_row[row] for i, row in enumerate(rows) if row in self._by_row}
        verdicts = Verdicts({i: chain.failure for i, chain in chains.items() if chain.failure})
        for turn in range(max((len(chain.links) for chain in chains.values()), default=0)):
            users: dict[_Processor, dict[int, LogitRequest]] = defaultdict(dict)
            for index, chain in chains.items():
                if turn < len(chain.links) and index not in verdicts.failures:
                    processor, request = chain.links[turn]
                    users[processor][index] = request
            for processor, requests in users.items():
                self._run(processor, logits, requests, verdicts)
        return verdicts

    def _run(
        self,
        processor: _Processor,
        logits: Tensor,
        requests: dict[int, LogitRequest],
        verdicts: Verdicts,
    ) -> None:
        indices = list(requests)
        selected = self._platform.upload(np.array(indices))
        batch = LogitBatch(logits=logits.index_select(0, selected), requests=[*requests.values()])
        try:
            result = _checked(processor.process(batch), (len(indices), logits.shape[1]))
            result = result.to(logits).clamp_max(_MAX_LOGIT)
        except (Exception, SystemExit) as error:
            if len(indices) == 1:
                verdicts.failures[indices[0]] = _failure(processor.name, error)
                return
        else:
            logits.index_copy_(0, selected, result)
            verdicts.peaks.append(
                (processor.name, indices, self._platform.download(result.amax(1)))
            )
            return
        for index, request in requests.items():
            self._run(processor, logits, {index: request}, verdicts)


def _checked(result: object, shape: tuple[int, int]) -> Tensor:
    if not torch.is_tensor(result):
        raise TypeError(f"it must return the logits, but returned {type(result).__name__}")
    if result.shape != shape or not result.is_floating_point():
        raise TypeError(
            f"it must return floats of shape {shape}, not {result.dtype} of {tuple(result.shape)}"
        )
    return result


def _load_custom(text: str) -> _Processor:
    try:
        custom = CustomLogitProcessor.from_str(text)
    except Exception as error:
        raise RequestError(
            f"It can't be loaded ({type(error).__name__}: {error}). Send the to_str() of a "
            "CustomLogitProcessor whose imports the engine has, from the same version of Python."
        ) from None

    def process(batch: LogitBatch) -> Tensor:
        for request in batch.requests:
            if request.custom_params is not None:
                request.custom_params["__req__"] = request
        return custom(batch.logits, [request.custom_params for request in batch.requests])

    return _Processor(type(custom).__name__, process)


def _failure(name: str, error: BaseException) -> Ending:
    if isinstance(error, RequestError):
        return Ending("invalid", sendable(f"The logit processor {name} can't be used: {error}"))
    logger.warning("The logit processor %r has failed.", name, exc_info=error)
    return Ending(
        "error", sendable(f"The logit processor {name} failed with {type(error).__name__}: {error}")
    )
