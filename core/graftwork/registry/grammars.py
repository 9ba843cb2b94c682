"""Chooses the grammar backend, alike in the front end and in the step loop."""

from graftwork.api import Capability, ConfigurationError
from graftwork.registry.discovery import Entry
from graftwork.registry.settings import GrammarOptions, ProviderOptions
from graftwork.registry.setup import Setup


def grammar_backend(setup: Setup) -> Entry | None:
    """None if the engine takes no grammars."""
    name = setup.get(ProviderOptions).grammar_backend
    usable = [entry for entry in setup.registry.entries("grammar") if not entry.problem]
    options = setup.get(GrammarOptions)
    has_pattern = options.constrained_json_whitespace_pattern is not None
    has_bound = options.constrained_json_max_whitespace_cnt is not None
    if has_pattern + has_bound + options.constrained_json_disable_any_whitespace > 1:
        raise ConfigurationError("The constrained_json options exclude each other. Give only one.")
    if name == "none" or not (usable or has_pattern or setup.named("grammar")):
        return None
    candidates = setup.candidates("grammar")
    if not has_pattern:
        return candidates[0]
    able = [one for one in usable if Capability.WHITESPACE_PATTERNS in one.provider.capabilities]
    if chosen := next((entry for entry in candidates if entry in able), None):
        return chosen
    raise ConfigurationError(
        f"The {candidates[0]} can't do constrained_json_whitespace_pattern. Use "
        "constrained_json_max_whitespace_cnt, or set grammar_backend to one of: "
        f"{', '.join(entry.name for entry in able) or 'none installed'}."
    )
