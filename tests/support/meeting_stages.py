"""A plugin whose `meeting` Mixtral fails unless all its stages are once in a pass together."""

import os
from pathlib import Path

from graftwork.api import Capability, Provider, hookimpl
from graftwork_models_standard.mixtral import Mixtral
from tests.support.engines import wait_until

KEYWORDS = {"plugins": [__name__], "model_impl": "meeting"}
FOLDER_VARIABLE = "MEETING_STAGES_FOLDER"
"""Passes are counted once it exists. Each stage that has come leaves a file there."""


class Meeting(Mixtral):
    recordable = False  # A replayed step would skip the Python that waits.
    num_passes = 0

    def forward(self, batch):
        folder, stage = Path(os.environ[FOLDER_VARIABLE]), self.context.stage
        # The last stage waits in the first pass after the prompts', and each other is one ahead.
        if self.num_passes == stage.count - stage.index:
            (folder / str(stage.index)).touch()
            wait_until(lambda: len(list(folder.iterdir())) == stage.count)
        self.num_passes += folder.exists()
        return super().forward(batch)


@hookimpl
def graftwork_models():
    yield Provider("meeting", Meeting, capabilities={Capability.STAGES, Capability.SHARDING})
