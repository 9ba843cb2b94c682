"""Imports the libraries that would reach for the network as they load."""

import sys
from contextlib import suppress

import pytest


def import_bitsandbytes():
    """It would ask the Hub for a kernel, by way of `kernels`. PEFT imports it if it is there."""
    with pytest.MonkeyPatch.context() as patch, suppress(ModuleNotFoundError):
        patch.setitem(sys.modules, "kernels", None)
        import bitsandbytes

        return bitsandbytes
