"""`graftwork new-plugin`: a package with one working provider, its options and its tests."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import CommandProvider, Provider, hookimpl, option


@dataclass(frozen=True)
class NewPluginOptions:
    """The plugin."""

    family: str = option(
        "",
        "A family such as `schedulers`, or any kind of provider that `graftwork plugins` lists.",
    )
    name: str = option("", "The name of the provider, and of the folder to write.")


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield CommandProvider(
        "new-plugin",
        f"{__name__}.command:NewPluginCommand",
        summary="Write a package with a working provider, typed options and tests.",
        options=NewPluginOptions,
        positionals=("family", "name"),
        engine_flags=False,
    )
