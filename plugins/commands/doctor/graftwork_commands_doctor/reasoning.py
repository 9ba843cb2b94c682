"""Reads core's survey of the plugins: why each choice was made, and what would improve it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graftwork_commands_doctor.machine import Family
from graftwork_commands_doctor.report import Choice

ON_DEVICE = ("prefill_attention", "decode_attention", "kernels", "sampler")
"""No engine runs without these, and they decide its speed."""
_ROLES = (*ON_DEVICE, "lora", "grammar", "policy", "cache")


class Reasoning:
    def __init__(self, survey: Mapping[str, Any]) -> None:
        self._survey = survey
        self._defaults = survey["defaults"]
        self._providers = {(each["kind"], each["name"]): each for each in survey["providers"]}
        self.platform: str | None = self._defaults["platform"]["name"]

    def choices(self, named: bool) -> list[Choice]:
        if not self.platform:
            return []
        usable = [
            n for (k, n), each in self._providers.items() if k == "platform" and each["usable"]
        ]
        if named:
            why = "named by --device"
        elif len(usable) == 1:
            why = "the only usable one"
        else:
            why = "a usable accelerator comes first"
        return [Choice("platform", "platform", self.platform, why), *map(self._choice, _ROLES)]

    def problems(self) -> Iterator[str]:
        for failure in self._survey["failed"]:
            yield f"The plugin {failure['package']} failed to load: {failure['reason']}"
        for role in ON_DEVICE if self.platform else ("platform",):
            if reason := self._defaults[role]["reason"]:
                yield reason

    def advice(self, families: Iterable[Family], build: str | None) -> list[str]:
        lines = [line for family in families for line in self._for_hardware(family, build)]
        for role in ON_DEVICE:
            kind = self._defaults[role]["kind"]
            for each in self._passed_over(role):
                name = f"{each['name']} ({kind})"
                lines.append(f"{self.platform} prefers {name}, but {self._obstacle(kind, each)}.")
        return list(dict.fromkeys(lines))

    def _for_hardware(self, family: Family, build: str | None) -> Iterator[str]:
        provider, name = self._providers.get(("platform", family.platform)), family.platform
        start = f"To use the {family.label},"
        if provider is None:
            yield f'{start} install the {name} extra: `pip install ".[{name}]"` in a clone.'
        if family.build and build and not build.startswith(family.build):
            yield f"{start} install torch built for {family.build}. This one is for {build}."
        elif provider and not provider["usable"]:
            yield f"The {family.label} can't be used, because {provider['reason']}."

    def _choice(self, role: str) -> Choice:
        default = self._defaults[role]
        kind, name = default["kind"], default["name"]
        listed = [each["name"] for each in default["preferences"]]
        if name not in listed:
            return Choice(role, kind, name, default["reason"] or "the only usable one")
        obstacles = [f"{e['name']}: {self._obstacle(kind, e)}" for e in self._passed_over(role)]
        why = f"the best usable ({'; '.join(obstacles)})" if obstacles else "first choice"
        later = listed[listed.index(name) + 1 :]
        usable = [each for each in later if self._providers.get((kind, each), {}).get("usable")]
        return Choice(role, kind, name, why, usable)

    def _passed_over(self, role: str) -> Iterator[Mapping[str, Any]]:
        for each in self._defaults[role]["preferences"]:
            if each["name"] == self._defaults[role]["name"]:
                return
            yield each

    def _obstacle(self, kind: str, preference: Mapping[str, Any]) -> str:
        if provider := self._providers.get((kind, preference["name"])):
            return str(provider["reason"] or "it is made for particular checkpoints")
        return f"{preference['package'] or 'its package'} is not installed"
