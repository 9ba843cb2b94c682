"""The prompts of a run: random, or from a file."""

import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

from graftwork.api import ConfigurationError
from graftwork_commands_bench.options import BenchOptions

DEFAULT_PROMPTS = 200
LENGTH_KEYS = ("max_tokens", "max-tokens", "maxTokens")
WORDS = """
    air back bank bed bird boat book box bread car case cat city cold cup day dog door earth end
    eye face farm field fire fish floor food foot friend game glass gold green ground hand head
    heart hill home horse hour house ice job key king lake land law leaf life light line list love
    man map milk mind money moon music name night note oil page paper park part place plan plant
    point rain red ring river road rock room salt school sea seed ship side sky snow song sound
    star stone story street sun table team time town tree voice wall water week wind wood word
""".split()  # noqa: SIM905
"""Common enough to be one token each in most vocabularies."""


@dataclass(frozen=True)
class Prompt:
    content: str | list[int]
    max_tokens: int


def random_prompts(options: BenchOptions, vocab_size: int | None) -> list[Prompt]:
    """As ids below `vocab_size`, or without one as text."""
    rng = Random(options.seed)

    def length(longest: int) -> int:
        return rng.randint(max(1, math.ceil(longest * options.range_ratio)), longest)

    prefixes = [
        _draw(rng, options.shared_prefix_len, vocab_size) for _ in range(options.num_prefixes)
    ]
    prompts = []
    for index in range(options.num_prompts or DEFAULT_PROMPTS):
        items = prefixes[index % len(prefixes)] + _draw(rng, length(options.input_len), vocab_size)
        prompts.append(Prompt(items if vocab_size else " ".join(items), length(options.output_len)))
    rng.shuffle(prompts)
    return prompts


def warmup_prompts(options: BenchOptions, like: Prompt) -> list[Prompt]:
    """Reversed, so that they leave no timed prompt in a prefix cache."""
    return [Prompt(like.content[:32][::-1], min(8, like.max_tokens))] * options.warmup_requests


def _draw(rng: Random, count: int, vocab_size: int | None) -> list[Any]:
    return rng.choices(range(vocab_size), k=count) if vocab_size else rng.choices(WORDS, k=count)


def dataset_prompts(path: str, options: BenchOptions) -> list[Prompt]:
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
        found = (_prompt(place, row, options.output_len) for place, row in _rows(text))
        prompts = list(islice(filter(None, found), options.num_prompts))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigurationError(f"Can't read --dataset {path}: {error}") from None
    if len(prompts) < (options.num_prompts or 1):
        raise ConfigurationError(
            f"{path} holds {len(prompts)} prompts. Give a longer file or a lower --num-prompts."
        )
    if len({type(prompt.content) for prompt in prompts}) > 1:
        raise ConfigurationError(f"{path} mixes texts with lists of ids. Give one kind.")
    return prompts


def _rows(text: str) -> Iterator[tuple[str, Any]]:
    if text.lstrip().startswith("["):
        yield from ((f"item {number}", row) for number, row in enumerate(json.loads(text), 1))
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON: {error.msg}.") from None


def _prompt(place: str, row: Any, default_length: int) -> Prompt | None:
    match row:
        case {"conversations": [{"value": str(content)}, *_]} if content:
            return Prompt(_whole(content), default_length)
        case {"conversations": list()}:
            return None  # ShareGPT has empty ones.
        case {"prompt": content} if content and _is_text_or_ids(content):
            length = next((row[key] for key in LENGTH_KEYS if key in row), default_length)
            if type(length) is not int or length < 1:
                raise ValueError(f"{place} needs max_tokens as a bare integer above 0, like 128.")
            return Prompt(_whole(content) if isinstance(content, str) else content, length)
    raise ValueError(f"{place} needs a `prompt`, as text or ids, or ShareGPT's `conversations`.")


def _is_text_or_ids(content: Any) -> bool:
    return isinstance(content, str) or (
        isinstance(content, list) and {*map(type, content)} == {int}
    )


def _whole(text: str) -> str:
    """Scraped text may hold half of an emoji's surrogate pair, which can't be sent."""
    return text.encode(errors="replace").decode()
