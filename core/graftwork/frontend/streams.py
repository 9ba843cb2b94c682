"""The caller's ways to wait for a job. Leaving any of them early aborts its requests."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import ExitStack

from graftwork.frontend.client import Client
from graftwork.frontend.jobs import Job, Result

BAR_DELAY_SECONDS = 1.0


class _Reader:
    def __init__(self, job: Job, client: Client, engine: object) -> None:
        self._job = job
        self._client = client
        self._engine = engine  # It would shut down if it were collected.

    def __del__(self) -> None:
        self._client.cancel_soon(self._job)

    def _chunk(self, index: int, result: Result) -> Result:
        return result | {"index": index} if self._job.is_list else result

    def _in_order(self, results: dict[int, Result]) -> Result | list[Result]:
        return [results[i] for i in range(len(results))] if self._job.is_list else results[0]


class Stream(_Reader, Iterator[Result]):
    def __next__(self) -> Result:
        if taken := self._take():
            return self._chunk(*taken)
        raise StopIteration

    def close(self) -> None:
        self._client.cancel(self._job)

    def _take(self) -> tuple[int, Result] | None:
        try:
            while not (taken := self._job.take()) and not self._job.is_exhausted:
                waiter: Future[None] = Future()
                if self._job.watch(waiter):
                    waiter.result()
        except BaseException:
            self.close()
            raise
        return taken


class AsyncStream(_Reader, AsyncIterator[Result]):
    async def __anext__(self) -> Result:
        if taken := await self._take():
            return self._chunk(*taken)
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._client.cancel(self._job)

    async def vetted(self) -> "AsyncStream":
        """Only output shows that a grammar compiles or an adapter exists, so wait if need be."""
        specs = (sample.spec for sample in self._job.samples)
        if any(spec.adapter or (spec.guide and spec.guide.grammars) for spec in specs):
            try:
                if self._job.watch(waiter := asyncio.get_running_loop().create_future()):
                    await waiter
                self._job.raise_if_refused()
            except BaseException:
                self._client.cancel(self._job)
                raise
        return self

    async def _take(self) -> tuple[int, Result] | None:
        try:
            while not (taken := self._job.take()) and not self._job.is_exhausted:
                waiter = asyncio.get_running_loop().create_future()
                if self._job.watch(waiter):
                    await waiter
        except BaseException:
            self._client.cancel(self._job)
            raise
        return taken


def collect(
    stream: Stream, *, show_progress: bool, label: str = "Generating"
) -> Result | list[Result]:
    """The results of a job that isn't streamed, which has one chunk for each sample."""
    results, bar = {}, None
    with ExitStack() as cleanup:
        cleanup.callback(stream.close)
        if show_progress and (total := len(stream._job.samples)) > 1:
            from tqdm.auto import tqdm

            bar = tqdm(desc=label, total=total, unit="req", delay=BAR_DELAY_SECONDS)
            cleanup.callback(bar.close)
        for index, result in iter(stream._take, None):
            results[index] = result
            if bar is not None:
                bar.update()
    return stream._in_order(results)


async def async_collect(stream: AsyncStream) -> Result | list[Result]:
    results = {}
    while taken := await stream._take():
        results[taken[0]] = taken[1]
    return stream._in_order(results)
