"""CPUs that overlap steps, one with little room for KV. Child processes can import them."""

from dataclasses import replace

import graftwork_hardware_cpu
from graftwork.api import Capability, hookimpl
from graftwork_hardware_cpu.platform import CpuPlatform

BUDGET = 2**18


class SmallBudget(CpuPlatform):
    def kv_budget(self, rehearse):
        rehearse()
        return BUDGET


@hookimpl
def graftwork_platforms():
    [cpu] = graftwork_hardware_cpu.graftwork_platforms()
    overlapping = {*cpu.capabilities, Capability.OVERLAP}
    yield replace(cpu, name="small_budget", target=SmallBudget, capabilities=overlapping)
    yield replace(cpu, name="overlapping", capabilities=overlapping)
