"""Puts the report together."""

import subprocess
import sys
from importlib.util import find_spec

import msgspec

from graftwork.api import Command, ConfigurationError, EngineError
from graftwork_commands_doctor import DoctorOptions, checks, machine, text
from graftwork_commands_doctor.reasoning import Reasoning
from graftwork_commands_doctor.report import Report


class DoctorCommand(Command):
    def run(self) -> int:
        options: DoctorOptions = self.context.options
        if options.only and not options.check:
            raise ConfigurationError("--only chooses among the suites of --check. Add --check.")
        if options.check and not find_spec("pytest"):
            raise ConfigurationError(
                f"--check needs pytest. Install it with `{sys.executable} -m pip install pytest`."
            )
        report = self._examine_apart() if options.check else self._examine()
        if not options.json:
            print(text.findings(report), flush=True)
        if options.check:
            self._check(report)
        if options.json:
            print(msgspec.json.format(msgspec.json.encode(report)).decode())
        return 0 if report.is_well else 1

    def _examine(self) -> Report:
        reasoning, accelerators = Reasoning(self.context.survey()), machine.find_accelerators()
        versions, problems = machine.find_versions(), list(reasoning.problems())
        running, subject = None, "torch"
        try:
            versions["torch build"] = machine.torch_build()
            if reasoning.platform:
                from graftwork_commands_doctor.trial import try_platform

                subject = f"The platform {reasoning.platform}"
                running = try_platform(self.context, reasoning.platform)
        except Exception as error:
            problems.append(f"{subject} can't start: {error}")
        counted = [f"{count} x {family.label}" for family, count in accelerators.items()]
        return Report(
            versions=versions,
            hardware=[machine.describe_host(), *counted],
            running=running,
            choices=reasoning.choices(named=self.context.options.device not in (None, "auto")),
            advice=reasoning.advice(accelerators, versions.get("torch build")),
            problems=problems,
        )

    def _examine_apart(self) -> Report:
        """This process must keep off the device, as some devices serve only one at a time."""
        command = [sys.executable, "-m", "graftwork", "doctor", "--json"]
        for name in ("device", "plugins", "disable_plugins"):
            if value := self.context.engine_options.get(name):
                command += [f"--{name.replace('_', '-')}"]
                command += [value] if isinstance(value, str) else value
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace")
        lines = done.stdout.splitlines()
        try:
            # Vendors' libraries print banners of their own.
            own = lines[lines.index("{") : lines.index("}") + 1]
            return msgspec.json.decode("".join(own), type=Report)
        except ValueError:
            raise EngineError(
                f"Starting the platform ended its process, with status {done.returncode}."
            ) from None

    def _check(self, report: Report) -> None:
        options: DoctorOptions = self.context.options
        progress = sys.stderr if options.json else sys.stdout
        if not report.running:
            print("No suite was run, since the platform can't start.", file=progress)
            return
        given = self.context.engine_options
        attributes = {
            "device": report.choices[0].name,
            "dtype": report.running.dtype,
            "plugins": given.get("plugins", ()),
            "options": {"disable_plugins": given.get("disable_plugins")},
        }
        selected = checks.select(report.choices, options.only)
        print("Checks", file=progress)
        for kind, provider in selected:
            print(f"  {kind}:{provider}", end="  ", file=progress, flush=True)
            report.checks.append(checks.run_suites(kind, provider, attributes))
            print(text.result(report.checks[-1]), file=progress, flush=True)
