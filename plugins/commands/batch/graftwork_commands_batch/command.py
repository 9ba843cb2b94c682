"""Runs the lines that have no result yet."""

import asyncio
import os
import sys
from collections.abc import Iterator

from tqdm import tqdm

from graftwork import Engine
from graftwork.api import Command, ConfigurationError, Source
from graftwork_commands_batch import BatchOptions
from graftwork_commands_batch.inputs import BadLine, Request, read_input
from graftwork_commands_batch.results import Results
from graftwork_commands_batch.routes import LocalRoutes

LOG_INTERVAL_SECONDS = 10
NO_OUTPUT = "Name the file for the results with -o."


class Batch(Command):
    def check(self) -> list[str]:
        options: BatchOptions = self.context.options
        items = read_input(options.input).items
        problems = [item.message for item in items if isinstance(item, BadLine)]
        return problems if options.output else [NO_OUTPUT, *problems]

    def run(self) -> int:
        options: BatchOptions = self.context.options
        if not options.output:
            raise ConfigurationError(NO_OUTPUT)
        model = self._model_name()
        batch = read_input(options.input)
        with Results(options.output, batch.digest, model) as results:
            total, earlier = len(batch.items), len(results.done)
            if earlier:
                _note(f"{options.output} already has {earlier} of {total} rows.")
            left = [item for item in batch.items if item.line not in results.done]
            for item in left:
                if isinstance(item, BadLine):
                    results.add_bad_line(item)
            if requests := [item for item in left if isinstance(item, Request)]:
                with self._start_engine() as engine:
                    asyncio.run(self._answer(engine, requests, results))
        failed = len(results.failures)
        _note(f"{options.output} is complete: {total - failed} succeeded and {failed} failed.")
        for line in sorted(results.failures)[:5]:
            _note(results.failures[line])
        return 1 if failed == total else 0

    def _start_engine(self) -> Engine:
        given = dict(self.context.engine_options)
        # It may come from a server's config file. Here it would fail lines that only have to wait.
        if given.pop("max_queued_requests", None) is not None:
            _note("--max-queued-requests has no effect on a batch. Use --max-concurrency.")
        return Engine(**given)

    def _model_name(self) -> str:
        given = self.context.engine_options
        if not (path := given.get("model_path")):
            raise ConfigurationError("Name the model with --model.")
        is_local = os.path.exists(os.path.expanduser(path))
        name = os.path.realpath(os.path.expanduser(path)) if is_local else Source.of(path).path
        return str(given.get("served_model_name") or name)

    async def _answer(self, engine: Engine, requests: list[Request], results: Results) -> None:
        options: BatchOptions = self.context.options
        routes = LocalRoutes(engine, self.context)
        info = await engine.async_get_server_info()
        # Some wait in the queue, so that a step is never short and the policy has a choice.
        concurrency = options.max_concurrency or 2 * info["max_running_requests"]

        async def work(queue: Iterator[Request]) -> None:
            for request in queue:
                results.add_response(request, *await routes.answer(request))
                bar.update()

        with tqdm(
            total=len(results.done) + len(requests),
            initial=len(results.done),
            unit="req",
            mininterval=0.1 if sys.stderr.isatty() else LOG_INTERVAL_SECONDS,
            disable=self.context.engine_options.get("show_progress") is False,
        ) as bar:
            queue = iter(requests)
            await asyncio.gather(*(work(queue) for _ in range(min(concurrency, len(requests)))))


def _note(text: str) -> None:
    print(text, file=sys.stderr)
