"""Request state, admission, page ownership and the plan for each step. No tensors."""

from graftwork.scheduler.config import SchedulerConfig
from graftwork.scheduler.pages import PagePool
from graftwork.scheduler.scheduler import Scheduler
from graftwork.scheduler.sliding import SlidingPool

__all__ = ["PagePool", "Scheduler", "SchedulerConfig", "SlidingPool"]
