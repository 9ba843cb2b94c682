"""Runs each provider's suites in a process of its own, which a driver's crash may take down."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from graftwork.api import ConfigurationError
from graftwork_commands_doctor.report import Choice, Outcome

PLAN_VARIABLE = "GRAFTWORK_DOCTOR_PLAN"
SUITES = {
    "platform": ["PlatformContract"],
    "kernels": ["KernelContract", "KVWriteContract", "PackedKernelContract"],
    "attention": ["AttentionContract"],
    "sampler": ["SamplerContract"],
    "lora": ["LoraContract"],
}


def select(choices: Sequence[Choice], only: Sequence[str]) -> list[tuple[str, str]]:
    """The kind and name of each provider that an engine may come to use on the device."""
    words = {
        (kind, name): {kind, name, f"{kind}:{name}"}
        for kind in SUITES
        for choice in choices
        if choice.kind == kind and choice.name
        for name in (choice.name, *choice.fallbacks)
    }
    if unknown := set(only).difference(*words.values()):
        known = ", ".join(map(":".join, words))
        raise ConfigurationError(f"--only names {', '.join(sorted(unknown))}. Here are: {known}.")
    return [pair for pair, own in words.items() if not only or own.intersection(only)]


def run_suites(kind: str, provider: str, attributes: Mapping[str, Any]) -> Outcome:
    folder = Path(tempfile.mkdtemp(prefix="graftwork-doctor-"))
    log, results, settings = folder / "pytest.log", folder / "results.xml", folder / "pytest.ini"
    plan = {"suites": SUITES[kind], "attributes": {**attributes, "provider": provider}}
    # Whatever project the user is in, and whatever it has set for pytest, has no say.
    settings.touch()
    environment = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST")}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", PLAN_VARIABLE: json.dumps(plan)}
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--noconftest", f"-c{settings}"]
    command += [f"--junitxml={results}", f"--basetemp={folder / 'files'}"]
    command += ["--pyargs", f"{__package__}.suites"]
    with log.open("w") as output:
        status = subprocess.call(command, env=environment, stdout=output, stderr=output)
    passed, skipped, failures = _read(results) if results.exists() else (0, 0, [])
    if status and not failures:
        failures = [f"pytest ended with status {status}"]
    elif not passed and not failures:
        failures = ["every test was skipped, so nothing is known"]
    if not failures:
        shutil.rmtree(folder)
    return Outcome(kind, provider, passed, skipped, failures, str(log) if failures else None)


def _read(results: Path) -> tuple[int, int, list[str]]:
    passed, skipped, failures = 0, 0, []
    for case in ElementTree.parse(results).iter("testcase"):
        if faults := [*case.iter("failure"), *case.iter("error")]:
            message = faults[0].get("message", "").partition("\n")[0]
            failures.append(f"{case.get('name')}: {message}")
        elif case.find("skipped") is not None:
            skipped += 1
        else:
            passed += 1
    return passed, skipped, failures
