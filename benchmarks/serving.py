"""Prints the rate of a workload that is streamed over HTTP, a connection to each request."""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from random import Random
from statistics import median
from typing import Any
from urllib.request import urlopen

import aiohttp

from benchmarks.engines import add_engine_flags, engine_keywords
from benchmarks.workloads import WORKLOADS, Workload


@contextmanager
def open_server(keywords: dict[str, Any]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [
        f"--{name.replace('_', '-')}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in (keywords | {"port": port}).items()
    ]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([sys.executable, "-m", "graftwork", "serve", *flags]) as server:
        try:
            while not _is_ready(url):
                if server.poll() is not None:
                    raise RuntimeError("The server failed to start.")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def _is_ready(url: str) -> bool:
    with suppress(OSError), urlopen(f"{url}/health"):
        return True
    return False


async def _stream(session: aiohttp.ClientSession, body: dict[str, Any]) -> None:
    tokens = 0
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                tokens += len(json.loads(line[6:])["choices"][0]["token_ids"])
    if tokens != body["max_tokens"]:
        raise RuntimeError(f"A stream had {tokens} of its {body['max_tokens']} tokens.")


async def measure(url: str, workload: Workload) -> float:
    common = {"temperature": workload.temperature, "ignore_eos": True, "stream": True}
    requests = zip(workload.prompts, workload.output_lengths, strict=True)
    bodies = [common | {"prompt": prompt, "max_tokens": length} for prompt, length in requests]
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        start = time.perf_counter()
        await asyncio.gather(*(_stream(session, body) for body in bodies))
        return workload.counted_tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_engine_flags(parser)
    parser.add_argument("--workload", choices=WORKLOADS, default="batch")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    make, rng = WORKLOADS[arguments.workload], Random(0)
    with open_server(engine_keywords(arguments.shape, arguments.options)) as url:
        asyncio.run(measure(url, make(rng).shortened()))
        rates = [round(asyncio.run(measure(url, make(rng)))) for _ in range(arguments.repeats)]
    print(json.dumps({"workload": arguments.workload, "rate": median(rates), "runs": rates}))


if __name__ == "__main__":
    main()
