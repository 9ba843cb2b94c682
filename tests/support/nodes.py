"""Runs `graftwork serve` on several nodes, each in a network namespace."""

import json
import os
import signal
import sys
from contextlib import contextmanager

import httpx

from tests.support.engines import ENDLESS, GREEDY, PROMPT, ROOMY, wait_until
from tests.support.namespaces import joined_pair
from tests.support.parity import branching_prompts
from tests.support.reference import LOGPROBS, Reference
from tests.support.servers import READY

SECRET = "a-secret-for-tests-alone"
HTTP_PORT, MEETING_PORT = 30000, 5000


def serve_flags(model, *flags):
    roomy = ["--json-model-override-args", json.dumps(ROOMY["json_model_override_args"])]
    roomy += ["--max-total-tokens", ROOMY["max_total_tokens"]]
    return ["-m", "graftwork", "serve", "--model", model, "--device", "cpu", *roomy, *flags]


class Program:
    """Python with these arguments, in a namespace."""

    def __init__(self, namespace, log, arguments, **variables):
        self.namespace, self._log = namespace, log
        environment = os.environ | {"GRAFTWORK_CLUSTER_SECRET": SECRET} | variables
        with log.open("w") as file:
            self.process = namespace.start(
                sys.executable, *arguments, stdout=file, stderr=file, env=environment
            )
        self.http = namespace.client(HTTP_PORT)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, text=READY):
        def found():
            assert self.process.poll() is None or text in self.log, self.log
            return text in self.log

        wait_until(found, 240)

    def processes(self, module):
        return [one for one in self.namespace.processes() if module in one.cmdline()]

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    def status(self, seconds=30):
        """How it exits, which must leave nothing in its namespace."""
        status = self.process.wait(seconds)
        wait_until(lambda: not self.namespace.processes(), 5)
        return status

    def assert_matches_transformers(self, model):
        reference, prompts = Reference(model), branching_prompts()[:3]
        body = {"input_ids": prompts, "sampling_params": GREEDY, **LOGPROBS}
        results = self.http.post("/generate", json=body).raise_for_status().json()
        for prompt, result in zip(prompts, results, strict=True):
            reference.assert_matches(prompt, result)

    @contextmanager
    def stream(self, params=ENDLESS, **fields):
        """Once a request is under way, gives a function that waits for its last event."""
        body = {"input_ids": PROMPT, "sampling_params": params, "stream": True, **fields}
        with self.http.stream("POST", "/generate", json=body) as response:
            events = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
            first = next(events)

            def last_event():
                event = first
                try:
                    for event in events:  # noqa: B007
                        pass
                except httpx.TransportError:
                    return None
                return json.loads(event)

            yield last_event


@contextmanager
def two_nodes(folder, model, *flags, tp_size=2, second_flags=()):
    with joined_pair() as pair:
        place = ["--nnodes", 2, "--dist-init-addr", f"{pair[0].address}:{MEETING_PORT}"]
        shared = serve_flags(model, "--tp", tp_size, *place, *flags)
        own = ([], ["--node-rank", 1, *second_flags])
        yield [
            Program(namespace, folder / f"node{rank}.log", [*shared, *own[rank]])
            for rank, namespace in enumerate(pair)
        ]
