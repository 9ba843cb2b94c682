"""A plugin whose `timed` Llama takes a while over each pass, and notes when."""

import os
import time
from pathlib import Path

from graftwork.api import Capability, Provider, hookimpl
from graftwork_models_standard.architectures import Llama

FOLDER_VARIABLE = "TIMED_STAGES_FOLDER"


class Timed(Llama):
    recordable = False  # A replayed step would skip the Python that keeps the times.

    def forward(self, batch):
        start = time.monotonic()
        time.sleep(0.1)
        with Path(os.environ[FOLDER_VARIABLE], str(self.context.stage.index)).open("a") as file:
            print(start, time.monotonic(), file=file)
        return super().forward(batch)


def read_passes(folder, stage):
    lines = Path(folder, str(stage)).read_text().splitlines()
    return [tuple(map(float, line.split())) for line in lines]


@hookimpl
def graftwork_models():
    yield Provider("timed", Timed, capabilities={Capability.STAGES})
