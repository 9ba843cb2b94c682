"""Virtual environments outside the checkout, made without a download."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.members import ROOT

BUILD_TOOLS = ("hatchling", "editables")


def user_environment():
    """This process's variables, less those that would lead a child back to the checkout."""
    dropped = ("PYTHONPATH", "PYTHONPYCACHEPREFIX", "VIRTUAL_ENV", "MAKEFLAGS", "MODEL", "ARGS")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return {**kept, "PIP_NO_INDEX": "1"}


def run(*command, cwd):
    result = subprocess.run(
        command, cwd=cwd, env=user_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def snapshot(path):
    """A git repository whose one commit is the working tree as it is now."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.split("\0"):
        if (ROOT / name).is_file():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, path / name)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    run("git", "init", cwd=path)
    run("git", "add", ".", cwd=path)
    run("git", *identity, "commit", "--no-gpg-sign", "--message", "Snapshot", cwd=path)
    return path


class Environment:
    """Holds the third-party libraries that `members` declare, and nothing of Graftwork.

    They are links to this process's copies, so an import that nobody declares fails here.
    """

    def __init__(self, path, members, tools=()):
        self.directory = path
        self.prefix = path / ".venv"
        venv.create(self.prefix, symlinks=True)
        # Outside the prefix, where pip won't uninstall through the links.
        borrowed = path / ".borrowed"
        borrowed.mkdir()
        _link_libraries([*tools, *(line for m in members for line in m.requires)], borrowed)
        packages = sysconfig.get_path("purelib", "venv", {"base": self.prefix})
        (self.prefix / packages / "borrowed.pth").write_text(f"{borrowed}\n")

    def install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.prefix / "bin" / "python"]
        run(*pip, "install", "--no-build-isolation", *arguments, cwd=self.directory)

    def run(self, program, *arguments):
        return run(self.prefix / "bin" / program, *arguments, cwd=self.directory)


def _link_libraries(lines, directory):
    pending, seen = [(line, "") for line in lines], set()
    while pending:
        line, extra = pending.pop()
        requirement = Requirement(line)
        name = canonicalize_name(requirement.name)
        wanted = not requirement.marker or requirement.marker.evaluate({"extra": extra})
        key = (name, frozenset(requirement.extras))
        if not wanted or key in seen or name.startswith("graftwork-"):
            continue
        seen.add(key)
        library = metadata.distribution(name)
        pending += [(r, e) for r in library.requires or () for e in ("", *requirement.extras)]
        for top in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
            if not (directory / top).exists():
                (directory / top).symlink_to(library.locate_file(top))
