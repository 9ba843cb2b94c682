"""Every suite fails a provider that is broken on purpose."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from graftwork import testing
from graftwork_server.testing import RoutesContract
from tests.contract import faulty_providers
from tests.contract.faulty_providers import FAULTS
from tools.members import ROOT


def test_every_suite_has_a_faulty_provider():
    exported = [RoutesContract, *(getattr(testing, name) for name in testing.__all__)]
    tried = {base for fault in FAULTS.values() for base in fault.suite.__mro__}
    assert {suite for suite in exported if hasattr(suite, "kind")} <= tried


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    report = tmp_path_factory.mktemp("faults") / "report.xml"
    tests = [f"{faulty_providers.__file__}::Test_{name}::{f.test}" for name, f in FAULTS.items()]
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "--tb=no", "-q"]
    run = subprocess.run([*command, f"--junitxml={report}", *tests], cwd=ROOT, capture_output=True)
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout + run.stderr
    return list(ElementTree.parse(report).iter("testcase"))


@pytest.mark.full
@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught(results, name):
    cases = [case for case in results if case.get("classname").endswith(f".Test_{name}")]
    assert [error.get("message") for case in cases for error in case.iter("error")] == []
    messages = [failure.get("message") for case in cases for failure in case.iter("failure")]
    assert messages, "The suite let it pass."
    assert [message for message in messages if not re.match(FAULTS[name].message, message)] == []
