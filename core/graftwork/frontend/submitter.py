"""Takes a call through middleware and intake to the step loop, and waits for its results."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from graftwork.frontend.client import Client
from graftwork.frontend.intake.arguments import image_list, with_defaults
from graftwork.frontend.intake.checks import check_ids
from graftwork.frontend.intake.common import Intake
from graftwork.frontend.intake.encoding import Encoding, Task
from graftwork.frontend.intake.generation import Generation
from graftwork.frontend.intake.middleware import Chain
from graftwork.frontend.jobs import Job
from graftwork.frontend.streams import AsyncStream, Stream, async_collect, collect


class Submitter:
    """`given` holds an `Engine` method's parameters. A stream keeps its `engine` alive."""

    def __init__(
        self, client: Client, intake: Intake, middleware: Chain | None, *, show_progress: bool
    ) -> None:
        self._client = client
        self._intake = intake
        self._middleware = middleware
        self._show_progress = show_progress

    def generate(self, given: Mapping[str, Any], engine: object) -> Any:
        stream = given["stream"]
        with self._intake.pairing.sharing_refusals(given, self._client.post):
            if self._middleware:
                given = self._middleware.rewrite(given)
            call = Generation(given, self._intake)
            job = call.new_job()
            chunks = Stream(job, self._client, engine)
            self._client.submit(job, call.portions())
        return chunks if stream else collect(chunks, show_progress=self._show_progress)

    async def async_generate(self, given: Mapping[str, Any], engine: object) -> Any:
        stream = given["stream"]
        with self._intake.pairing.sharing_refusals(given, self._client.post):
            if self._middleware:
                given = await asyncio.to_thread(self._middleware.rewrite, given)
            call = Generation(given, self._intake)
            job = call.new_job()
            chunks = AsyncStream(job, self._client, engine)
            await self._async_submit(job, call)
        return await (chunks.vetted() if stream else async_collect(chunks))

    def pool(self, given: Mapping[str, Any], task: Task, engine: object) -> Any:
        call = Encoding(given, self._intake, task)
        if self._middleware:
            call.pass_through(self._middleware)
        job = call.new_job()
        chunks = Stream(job, self._client, engine)
        self._client.submit(job, call.portions())
        return call.read(collect(chunks, show_progress=self._show_progress, label="Encoding"))

    async def async_pool(self, given: Mapping[str, Any], task: Task, engine: object) -> Any:
        call = Encoding(given, self._intake, task)
        if self._middleware:
            await asyncio.to_thread(call.pass_through, self._middleware)
        job = call.new_job()
        chunks, is_light = AsyncStream(job, self._client, engine), call.arguments.is_light
        await self._async_submit(job, call)
        results = await async_collect(chunks)
        return call.read(results) if is_light else await asyncio.to_thread(call.read, results)

    async def expand_images(self, input_ids: Sequence[int], image_data: Any) -> list[int]:
        prompt = check_ids("The prompt", input_ids, self._intake.limits.vocab_size)
        if self._middleware:
            given = with_defaults({"input_ids": prompt.tolist()})
            await asyncio.to_thread(self._middleware.rewrite, given)
        images = self._intake.images
        await images.to_thread(images.expand, prompt, image_list(image_data))
        return prompt.tolist()

    async def _async_submit(self, job: Job, call: Generation | Encoding) -> None:
        arguments, portions = call.arguments, call.portions()
        if arguments.is_light and not arguments.images:
            self._client.submit(job, portions)
            return
        to_thread = self._intake.images.to_thread if arguments.images else asyncio.to_thread
        try:
            await to_thread(self._client.submit, job, portions)
        except asyncio.CancelledError:
            self._client.cancel(job)
            raise
