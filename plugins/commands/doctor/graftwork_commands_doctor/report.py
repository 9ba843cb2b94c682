"""What the doctor found, which is also the shape of its JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Running:
    """The platform, once it has started."""

    devices: list[str]
    dtype: str
    """What a checkpoint in bfloat16 is computed in."""
    records_steps: bool
    collectives: str


@dataclass(frozen=True)
class Choice:
    role: str
    kind: str
    name: str | None
    why: str
    fallbacks: list[str] = field(default_factory=list)
    """They serve what the chosen one can't."""


@dataclass(frozen=True)
class Outcome:
    """That of one provider's suites."""

    kind: str
    provider: str
    passed: int
    skipped: int
    failures: list[str]
    log: str | None
    """Kept if anything failed."""


@dataclass
class Report:
    versions: dict[str, str]
    hardware: list[str]
    running: Running | None
    choices: list[Choice]
    advice: list[str]
    problems: list[str]
    checks: list[Outcome] = field(default_factory=list)

    @property
    def is_well(self) -> bool:
        return not self.problems and not any(outcome.failures for outcome in self.checks)
