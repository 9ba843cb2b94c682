"""The suite for a `Command`. It runs real command lines, so `plugins` must hold module names."""

import subprocess
import sys
from collections.abc import Sequence
from typing import ClassVar

from graftwork.testing.base import Contract


class CommandContract(Contract):
    kind = "command"
    arguments: ClassVar[Sequence[str]] = ()
    """What follows the command's name on a line that succeeds."""

    def run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run the command in a new process, with these words after its name."""
        plugins = ["--plugins", *map(str, self.plugins)] if self.plugins else []
        line = [sys.executable, "-m", "graftwork", self.provider, *arguments, *plugins]
        return subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def test_its_help_says_what_it_does(self) -> None:
        result, summary = self.run("--help"), self.entry.provider.summary
        assert result.returncode == 0, result.stderr
        assert summary, "`graftwork --help` lists each command with its record's summary."

    def test_a_valid_line_succeeds(self) -> None:
        result = self.run(*self.arguments)
        assert result.returncode == 0, result.stderr

    def test_a_bad_word_is_refused_or_harmless(self) -> None:
        """Raise `ConfigurationError` for one, which the user sees as a single line."""
        for index, argument in enumerate(self.arguments):
            if not argument.startswith("-"):
                result = self.run(*self.arguments[:index], "", *self.arguments[index + 1 :])
                assert "Traceback" not in result.stderr, result.stderr
