"""The requests that are timed. Their lengths are fixed, and the caller's RNG gives their ids."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Self


@dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]
    output_lengths: list[int]
    temperature: float = 0.0

    @property
    def counted_tokens(self) -> int:
        """The output, or the input if the output is only each first token."""
        if max(self.output_lengths) == 1:
            return sum(map(len, self.prompts))
        return sum(self.output_lengths)

    def shortened(self) -> Self:
        """For warming up."""
        return replace(self, output_lengths=[min(length, 4) for length in self.output_lengths])


def _text(rng: Random, length: int) -> list[int]:
    return rng.choices(range(10, 10_000), k=length)


def users(rng: Random, count: int = 1, prompt: int = 128, output: int = 512) -> Workload:
    return Workload([_text(rng, prompt) for _ in range(count)], [output] * count)


def batch(rng: Random) -> Workload:
    lengths = Random(0)
    pairs = [(lengths.randint(100, 1024), lengths.randint(100, 1024)) for _ in range(256)]
    return Workload([_text(rng, prompt) for prompt, _ in pairs], [out for _, out in pairs], 0.6)


def questions(rng: Random, documents: int = 4, system_prompt: int = 0) -> Workload:
    """256 short questions, each after 4,096 tokens of context, in no order."""
    system = _text(rng, system_prompt)
    contexts = [system + _text(rng, 4096 - system_prompt) for _ in range(documents)]
    prompts = [contexts[index * documents // 256] + _text(rng, 64) for index in range(256)]
    Random(0).shuffle(prompts)
    return Workload(prompts, [256] * 256)


HEADLINE = ("single", "batch", "prefix", "prefill")
USER_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
WORKLOADS: dict[str, Callable[[Random], Workload]] = {
    "single": users,
    "batch": batch,
    "prefix": questions,
    "prefill": partial(users, count=16, prompt=8192, output=1),
    "single-long": partial(users, prompt=8192),
    "prefix-32": partial(questions, documents=32),
    "prefix-system": partial(questions, system_prompt=1024),
    **{f"users-{count}": partial(users, count=count, output=128) for count in USER_COUNTS},
}
