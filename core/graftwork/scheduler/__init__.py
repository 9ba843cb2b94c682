"""Request state, admission, page ownership and the plan for each step. No tensors."""

from graftwork.scheduler.config import SchedulerConfig
from graftwork.scheduler.pages import PagePool
from graftwork.scheduler.scheduler import Scheduler

__all__ = ["PagePool", "Scheduler", "SchedulerConfig"]
