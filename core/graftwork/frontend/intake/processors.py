"""Checks the logit processors that a request asks for. None of their code runs here."""

from collections.abc import Mapping
from typing import Any

from graftwork.api import RequestError
from graftwork.frontend.intake.arguments import PromptOptions
from graftwork.frontend.intake.checks import portable
from graftwork.registry import Setup
from graftwork.registry.settings import FrontendOptions
from graftwork.transport.messages import ProcessorSpec

MAX_PARAMS_BYTES = 2**20


class ProcessorMenu:
    def __init__(self, setup: Setup) -> None:
        self._allows_custom = setup.get(FrontendOptions).enable_custom_logit_processor
        self.names: Mapping[str, str] = {
            name: entry.name
            for entry in setup.registry.entries("logit_processor")
            if not entry.problem
            for name in (entry.name, *entry.provider.aliases)
        }
        """The main name for each name and alias."""

    def spec(self, options: PromptOptions, params: dict[str, Any] | None) -> ProcessorSpec | None:
        names, custom = options.logit_processors, options.custom_logit_processor
        if not (names or custom):
            return None
        if custom and not self._allows_custom:
            raise RequestError(
                "custom_logit_processor runs the caller's code, so it needs an engine with "
                "enable_custom_logit_processor. Those named in logit_processors don't."
            )
        if not custom.isascii():
            raise RequestError("custom_logit_processor must be the result of to_str().")
        for name in names:
            if name not in self.names:
                raise RequestError(
                    f"There is no logit processor named {name[:40]!r}. "
                    f"Usable here: {', '.join(sorted(self.names)) or 'none'}."
                )
        return ProcessorSpec(
            names=tuple(self.names[name] for name in names),
            custom=custom,
            params=portable("custom_params", params, MAX_PARAMS_BYTES),
        )
