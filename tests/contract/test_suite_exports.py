import subprocess
import sys

from graftwork import testing
from graftwork.registry.kinds import KINDS
from graftwork_server.testing import RoutesContract


def test_every_kind_of_provider_has_an_exported_suite():
    exported = [RoutesContract, *(getattr(testing, name) for name in testing.__all__)]
    assert {suite.kind for suite in exported if hasattr(suite, "kind")} == set(KINDS)


def test_suites_without_tensors_load_no_torch():
    suites = "CacheContract, DetokenizerContract, PolicyContract, TokenizerContract"
    code = f"import sys; from graftwork.testing import {suites}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
