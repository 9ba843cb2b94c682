"""Sends prompts to a server, on a schedule."""

import asyncio
import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from random import Random
from time import perf_counter
from typing import Any

import aiohttp
import msgspec
from tqdm import tqdm

from graftwork.api import ConfigurationError, EngineError
from graftwork_commands_bench.options import BenchOptions
from graftwork_commands_bench.streams import Trace
from graftwork_commands_bench.workload import Prompt, warmup_prompts

PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions", "generate": "/generate"}
FAILURES = (aiohttp.ClientError, TimeoutError, ValueError, msgspec.MsgspecError)


class Traffic:
    def __init__(self, url: str, model: str | None, options: BenchOptions) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigurationError(f"--url must start with http:// or https://, unlike {url!r}.")
        self.model = model
        self._url = url.rstrip("/").removesuffix("/v1")
        self._options = options

    async def measure(self, prompts: Sequence[Prompt], *, show_progress: bool) -> list[Trace]:
        options = self._options
        if options.route == "chat" and not isinstance(prompts[0].content, str):
            raise ConfigurationError("The chat route takes text. Give ids to another --route.")
        _allow_many_sockets()
        key = options.api_key or os.environ.get("OPENAI_API_KEY")
        silence = options.request_timeout
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=silence, sock_read=silence),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        ) as self._session:
            self.model = self.model or await self._first_model()
            for prompt in warmup_prompts(options, prompts[0]):
                if error := (await self._send(self._body(prompt))).error:
                    raise EngineError(f"The warm-up request to {self._url} failed. {error}")
            if options.flush_cache:
                await self._call("POST", "/flush_cache")
            return await self._send_on_schedule(list(map(self._body, prompts)), show_progress)

    async def _send_on_schedule(self, bodies: list[bytes], show_progress: bool) -> list[Trace]:
        rate, rng = self._options.request_rate, Random(self._options.seed)
        slots = asyncio.Semaphore(self._options.max_concurrency or len(bodies))

        async def send(body: bytes) -> Trace:
            async with slots:
                trace = await self._send(body)
            bar.update()
            return trace

        with tqdm(total=len(bodies), unit="req", disable=not show_progress, leave=False) as bar:
            tasks, due = [], perf_counter()
            for body in bodies:
                if rate:  # By the clock, so that a late wake-up doesn't lower the rate.
                    await asyncio.sleep(due - perf_counter())
                    due += rng.expovariate(rate)
                tasks.append(asyncio.create_task(send(body)))
            return await asyncio.gather(*tasks)

    async def _send(self, body: bytes) -> Trace:
        url, headers = self._url + PATHS[self._options.route], {"Content-Type": "application/json"}
        trace = Trace(sent=perf_counter())
        try:
            async with self._session.post(url, data=body, headers=headers) as response:
                if response.status != 200:
                    trace.error = await _refusal(response)
                async for data in response.content.iter_any():
                    trace.feed(data, perf_counter())
            trace.finish(perf_counter())
        except FAILURES as error:
            trace.error, trace.ended = f"{type(error).__name__}: {error}", perf_counter()
        return trace

    def _body(self, prompt: Prompt) -> bytes:
        options = self._options
        extra = options.extra_body or {}
        sampling: dict[str, Any] = {"temperature": options.temperature}
        if not options.disable_ignore_eos:
            sampling["ignore_eos"] = True
        if options.route == "generate":
            sampling |= {
                "max_new_tokens": prompt.max_tokens,
                **(extra.get("sampling_params") or {}),
            }
            name = "text" if isinstance(prompt.content, str) else "input_ids"
            body = {name: prompt.content, "stream": True, **extra, "sampling_params": sampling}
            return msgspec.json.encode(body)
        body = {"model": self.model, "max_tokens": prompt.max_tokens, **sampling}
        if options.route == "chat":
            body["messages"] = [{"role": "user", "content": prompt.content}]
        else:
            body["prompt"] = prompt.content
        body |= {"stream": True, "stream_options": {"include_usage": True}, **extra}
        return msgspec.json.encode({key: value for key, value in body.items() if value is not None})

    async def _first_model(self) -> str:
        listing = await self._call("GET", "/v1/models")
        try:
            return str(msgspec.json.decode(listing)["data"][0]["id"])
        except (msgspec.DecodeError, LookupError, TypeError):
            raise EngineError(f"{self._url} lists no model. Name one with --model.") from None

    async def _call(self, method: str, path: str) -> bytes:
        try:
            async with self._session.request(method, self._url + path) as response:
                if response.status != 200:
                    raise EngineError(f"{self._url}{path} failed. {await _refusal(response)}")
                return await response.read()
        except FAILURES as error:
            raise EngineError(f"Can't reach {self._url}: {error}. Is it running?") from None


async def _refusal(response: aiohttp.ClientResponse) -> str:
    hint = " Give the server's key with --api-key." if response.status == 401 else ""
    return f"Status {response.status}: {(await response.text(errors='replace'))[:300]}{hint}"


def _allow_many_sockets() -> None:
    """Each request in flight has one, and the usual soft limit is 1,024 files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        soft = 65536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
