"""The scheduler's settings, with nothing left automatic."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    max_running_requests: int
    prompt_budget: int
    """Prompt tokens in one step. Without `chunked`, a longer prompt runs alone."""
    max_prompts: int | None = None
    """Prompts in one step."""
    max_queued_requests: int | None = None
    chunked: bool = True
    mixed: bool = True
    conservativeness: float = 1.0
    priority_sign: int = 0
    """1 if larger priorities win, -1 if smaller ones do, 0 without priority scheduling."""
    preemption_threshold: int = 10
