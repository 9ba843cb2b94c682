"""Installs packages beside Graftwork as their authors would, but into a folder of the test's."""

import os
import subprocess
import sys


def install(target, *projects):
    """With no index and without `--no-deps`, so that asking for any other package fails."""
    pip = ["-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", target]
    python(*pip, *projects, cwd=target.parent)


def search_path(target):
    """The PYTHONPATH of a process that has both Graftwork and what is in `target`."""
    return os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))


def python(*arguments, cwd, target=None):
    """What a command that succeeds prints."""
    environment = os.environ | ({"PYTHONPATH": search_path(target)} if target else {})
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_its_tests(project, target):
    """Against the installed copy, since `-P` keeps the project's folder off the path."""
    return python(
        "-P", "-m", "pytest", "-q", "-Werror::pytest.PytestWarning", cwd=project, target=target
    )
