"""`graftwork doctor`: what this machine has, what Graftwork makes of it, and whether that works."""

from collections.abc import Iterator
from dataclasses import dataclass

from graftwork.api import CommandProvider, Provider, hookimpl, option


@dataclass(frozen=True)
class DoctorOptions:
    """The examination."""

    device: str | None = option(None, "The platform to examine. Default: the one an engine takes.")
    json: bool = option(False, "Print JSON instead of text.")
    check: bool = option(False, "Also run the contract suites on the device. Needs pytest.")
    only: tuple[str, ...] = option(
        (), "With --check: only these kinds, providers or pairs, such as `kernels:torch`."
    )


@hookimpl
def graftwork_commands() -> Iterator[Provider]:
    yield CommandProvider(
        "doctor",
        "graftwork_commands_doctor.command:DoctorCommand",
        summary="Report the devices, the providers chosen and what to install; test them.",
        options=DoctorOptions,
        engine_flags=False,
    )
