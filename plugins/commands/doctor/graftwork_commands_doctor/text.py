"""The report, for a person to read."""

from collections.abc import Iterator, Sequence

from graftwork_commands_doctor.report import Choice, Outcome, Report

_MOST_FAILURES = 5


def findings(report: Report) -> str:
    sections = {
        "Versions": _table(list(report.versions.items())),
        "Hardware": report.hardware,
        "Platform": _table(list(_platform(report))),
        "Providers": _table(
            [(each.role, each.name or "none", _why(each)) for each in report.choices]
        ),
        "Advice": report.advice,
        "Problems": report.problems,
    }
    return "\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def result(outcome: Outcome) -> str:
    failures = outcome.failures
    counts = f"{outcome.passed} passed, {outcome.skipped} skipped"
    if not failures:
        return counts
    lines = [f"{len(failures)} FAILED, {counts}", *failures[:_MOST_FAILURES]]
    return "\n    ".join([*lines, f"The details are in {outcome.log}"])


def _platform(report: Report) -> Iterator[tuple[str, str]]:
    if running := report.running:
        yield "devices", ", and ".join(running.devices)
        yield "dtype", running.dtype
        yield "recorded steps", "yes" if running.records_steps else "no"
        yield "collectives", running.collectives


def _why(choice: Choice) -> str:
    return f"{choice.why}; then {', '.join(choice.fallbacks)}" if choice.fallbacks else choice.why


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
