"""The suite for a `Profiler`."""

from pathlib import Path

import numpy as np
import pytest

from graftwork.api import Platform, Profiler, ProfilerContext, RequestError
from graftwork.testing.base import Contract


class ProfilerContract(Contract):
    kind = "profiler"

    @pytest.fixture
    def profiler(self, platform: Platform) -> Profiler:
        """With its default activities."""
        profiler: Profiler = self.build(ProfilerContext(platform=platform))
        return profiler

    def trace(self, profiler: Profiler, stem: Path) -> None:
        """Have it record one matrix product."""
        platform = profiler.context.platform
        profiler.start()
        ones = platform.upload(np.ones((8, 8), np.float32))
        assert (platform.download(ones @ ones).wait() == 8).all()
        platform.synchronize()
        profiler.stop(stem)

    def test_each_trace_has_files_of_its_own(self, profiler: Profiler, tmp_path: Path) -> None:
        earlier: set[Path] = set()
        for stem in ("1.5-prefill", "1.5-decode"):
            self.trace(profiler, tmp_path / stem)
            new = set(tmp_path.iterdir()) - earlier
            assert new, "It has written nothing."
            assert all(path.name.startswith(stem) for path in new)
            earlier |= new

    def test_one_that_never_starts_disturbs_no_other(
        self, profiler: Profiler, platform: Platform, tmp_path: Path
    ) -> None:
        self.trace(self.build(ProfilerContext(platform=platform)), tmp_path / "trace")
        assert any(tmp_path.iterdir())

    def test_an_unknown_activity_is_refused(self, platform: Platform) -> None:
        with pytest.raises(RequestError):
            self.build(ProfilerContext(platform=platform, activities=frozenset(["NO_SUCH_THING"])))
