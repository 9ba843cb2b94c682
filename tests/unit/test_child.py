"""A child process whose parent dies while it starts."""

import subprocess
import sys

import msgspec

SLOW_TO_CLEAR_UP = """
import shutil, sys, time
from pathlib import Path
from graftwork.child import become_child

remove, directory = shutil.rmtree, Path(sys.argv[1])
shutil.rmtree = lambda *a, **k: (remove(*a, **k), time.sleep(1), print("cleared", flush=True))
become_child(directory, owns_directory=True)
while True:
    (directory / "options").read_bytes()
"""


def test_an_orphan_clears_up_and_ends_without_a_traceback(tmp_path):
    (directory := tmp_path / "sockets").mkdir()
    (directory / "options").write_bytes(msgspec.msgpack.encode({}))
    command = [sys.executable, "-c", SLOW_TO_CLEAR_UP, directory]
    child = subprocess.run(command, input="", capture_output=True, text=True, check=False)
    assert (child.returncode, child.stdout, child.stderr) == (1, "cleared\n", "")
    assert not directory.exists()
