"""What all contract suites share: finding and building the provider under test."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import pytest

from graftwork.api import Context, Platform, PlatformContext
from graftwork.registry import Entry, Setup


class Contract:
    """Subclass a suite and set `provider`. The other attributes are optional."""

    kind: ClassVar[str]
    provider: ClassVar[str]
    """The name of the one under test."""
    options: ClassVar[Mapping[str, Any]] = {}
    """The provider's own options and, except for routes, other `Engine` keywords."""
    plugins: ClassVar[Sequence[object]] = ()
    """Plugins that are not installed as packages."""
    device: ClassVar[str] = "cpu"
    """The platform to run on."""

    @pytest.fixture(autouse=True)
    def _discover(self) -> None:
        self.engine_setup = Setup(
            {**self._engine_options(), "plugins": self.plugins, "device": self.device}
        )

    def _engine_options(self) -> Mapping[str, Any]:
        return self.options

    @pytest.fixture
    def platform(self) -> Iterator[Platform]:
        """That of `device`, activated."""
        platform = self.engine_setup.build(self.engine_setup.platform, PlatformContext())
        with platform.activate():
            yield platform

    @property
    def entry(self) -> Entry:
        return self.engine_setup.lookup(self.kind, self.provider)

    def build(self, context: Context) -> Any:
        """The provider, given a context of its kind. Its `options` are filled in."""
        return self.engine_setup.build(self.entry, context)

    def declares(self, capability: str) -> bool:
        """Whether the provider's record has this capability."""
        return capability in self.entry.provider.capabilities


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "Still waiting after 30 seconds."
        time.sleep(0.01)
