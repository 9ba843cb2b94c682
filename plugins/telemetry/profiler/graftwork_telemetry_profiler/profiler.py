"""Records with torch's profiler."""

from functools import partial
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from graftwork.api import Profiler, ProfilerContext, RequestError

_ACTIVITIES = ("CPU", "GPU", "MEM")


class TorchProfiler(Profiler):
    def __init__(self, context: ProfilerContext) -> None:
        super().__init__(context)
        wanted = {"CPU", "GPU"} if context.activities is None else context.activities
        if not wanted.issubset(_ACTIVITIES):
            raise RequestError(f"activities can hold only {', '.join(_ACTIVITIES)}.")
        names = {"CPU"} if wanted & {"CPU", "MEM"} else set()
        if "GPU" in wanted and (device := context.platform.device.type) != "cpu":
            names.add(device.upper())
        if not names:
            raise RequestError("activities leaves nothing to record on this device. Include CPU.")
        self._new_profile = partial(
            profile,
            activities=[getattr(ProfilerActivity, name) for name in names],
            with_stack=context.with_stack,
            record_shapes=context.record_shapes,
            profile_memory="MEM" in wanted,
        )
        self._profile: profile | None = None

    def start(self) -> None:
        self._profile = self._new_profile()
        self._profile.start()

    def stop(self, stem: Path) -> None:
        taken, self._profile = self._profile, None
        assert taken
        taken.stop()
        taken.export_chrome_trace(f"{stem}.trace.json.gz")
