"""Decides how far a request has got, so that no test depends on the speed of its machine.

It is also a plugin, which child processes can import.
"""

import itertools
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from unittest.mock import patch

from graftwork.api import LogitProcessor, Provider, hookimpl

SLOW = {"logit_processors": ["slow"]}
"""Keywords, or fields of a body, with which 4,000 tokens last for over a minute."""


def gated(file):
    """Fields of an OpenAI body, whose first step hangs until `file` exists."""
    return {"logit_processors": ["gate"], "custom_params": {"file": str(file)}}


def has_reached(file):
    return Path(f"{file}.reached").exists()


def pause_after(engine, steps, mode="in_place"):
    """Let a paused engine in this process take exactly so many steps, and pause it again."""
    from graftwork.runner.loop import StepLoop
    from graftwork.transport.commands import Pause

    take_step, numbers, pausing = StepLoop._step, itertools.count(1), Future()

    def step(loop, plan):
        take_step(loop, plan)
        if plan and threading.current_thread() is engine._host._thread and next(numbers) == steps:
            # The loop takes this in before it plans again.
            pausing.set_result(engine._client.call(Pause(mode=mode)))

    with patch.object(StepLoop, "_step", step):
        engine.continue_generation()
        pausing.result(120).result()


class Slow(LogitProcessor):
    def process(self, batch):
        time.sleep(0.02)
        return batch.logits


class Gate(LogitProcessor):
    def process(self, batch):
        for request in batch.requests:
            file = Path(request.custom_params["file"])
            Path(f"{file}.reached").touch()
            while not file.exists():
                time.sleep(0.01)
        return batch.logits


@hookimpl
def graftwork_logit_processors():
    yield Provider("slow", Slow)
    yield Provider("gate", Gate)


@hookimpl
def graftwork_samplers():
    yield Provider("never_built", lambda context: threading.Event().wait())
