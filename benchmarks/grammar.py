"""Prints a line of JSON with the decode rates of free requests and of ones under a JSON schema.

The weights are random, so a bias on the quote keeps strings to a few tokens. Both kinds of request
get it. The tokenizer is made up too: byte-level BPE, with about Llama 3's mix of tokens.
"""

import argparse
import json
import math
import string
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from random import Random
from statistics import median
from typing import Any

from benchmarks.engines import SHAPES, add_engine_flags, open_engine
from graftwork import Engine

END = "<|end|>"
SPECIAL_TOKENS = 256
TOKENS_IN_A_STRING = 6
_PUNCTUATION = '""",,::{}[]()..;\'-_/\\=<>*\n'
_SCRIPTS = (range(0x430, 0x450), range(0x3B1, 0x3C9), range(0x4E00, 0x5200))


def schema(length: int, max_string: int | None) -> dict[str, Any]:
    """A list of records that is too long to end within `length` tokens."""
    text = {"type": "string"} | ({"maxLength": max_string} if max_string else {})
    properties = {
        "name": text,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "active": {"type": "boolean"},
        "tags": {"type": "array", "items": text, "maxItems": 3},
        "note": text,
    }
    record = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    return {"type": "array", "items": record, "minItems": length // 20 + 1}


def pieces(rng: Random) -> Iterator[str]:
    yield from ("".join(digits) for digits in product(string.digits, repeat=3))
    yield from (start + " " * 32 for start in ("", "\n"))
    while True:
        kind, space = rng.random(), " " * (rng.random() < 0.55)
        if kind < 0.08:
            yield space + "".join(rng.choices(_PUNCTUATION, k=rng.randint(2, 4)))
        elif kind < 0.15:
            yield space + "".join(map(chr, rng.choices(rng.choice(_SCRIPTS), k=rng.randint(1, 3))))
        else:
            syllables = (rng.choice("bcdfglmnprst") + rng.choice("aeiou") for _ in range(5))
            word = "".join(syllables)[: rng.randint(3, 10)]
            yield space + (word.title() if rng.random() < 0.25 else word)


def write_tokenizer(directory: str, vocab_size: int) -> None:
    """Ids below 256 are the bytes. Each later token is an earlier one and one more byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()  # type: ignore[no-untyped-call]
    vocabulary, merges = {letters[byte]: byte for byte in range(256)}, []
    source, size = pieces(Random(0)), vocab_size - SPECIAL_TOKENS
    while len(vocabulary) < size:
        piece = "".join(letters[byte] for byte in next(source).encode())
        for end in range(2, len(piece) + 1):
            if piece[:end] not in vocabulary and len(vocabulary) < size:
                vocabulary[piece[:end]] = len(vocabulary)
                merges.append((piece[: end - 1], piece[end - 1]))
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([END, *(f"<|spare_{i}|>" for i in range(SPECIAL_TOKENS - 1))])
    wrapper = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END)  # type: ignore[no-untyped-call]
    wrapper.save_pretrained(directory)


def measure(
    engine: Engine, prompts: list[list[int]], parameters: dict[str, Any], length: int
) -> tuple[float, str]:
    """Tokens a second after the first of each request, and one of the texts."""
    seconds = []
    for count in (1, length):
        engine.flush_cache()
        start = time.perf_counter()
        results = engine.generate(
            input_ids=prompts, sampling_params=parameters | {"max_new_tokens": count}
        )
        seconds.append(time.perf_counter() - start)
        if any(len(result["output_ids"]) != count for result in results):
            raise RuntimeError("A request ended early.")
    return len(prompts) * (length - 1) / (seconds[1] - seconds[0]), results[0]["text"]


def compare(engine: Engine, vocab_size: int, arguments: argparse.Namespace) -> dict[str, Any]:
    rng, length = Random(0), arguments.length
    prompts = [rng.choices(range(256, vocab_size // 2), k=128) for _ in range(arguments.requests)]
    bias = {ord('"'): math.log(vocab_size / TOKENS_IN_A_STRING)}
    bias |= {ord(mark): 4.0 for mark in ",:[]{}"}
    free = {"temperature": 1.0, "ignore_eos": True, "logit_bias": bias}
    held = free | {"json_schema": schema(length, arguments.max_string)}
    for parameters in (free, held):
        measure(engine, prompts, parameters, min(length, 32))
    rates: dict[str, list[float]] = {"free": [], "constrained": []}
    for _ in range(arguments.repeats):
        for runs, parameters in zip(rates.values(), (free, held), strict=True):
            rate, text = measure(engine, prompts, parameters, length)
            runs.append(rate)
    return {
        **{name: round(median(runs), 1) for name, runs in rates.items()},
        "ratio": round(median(rates["constrained"]) / median(rates["free"]), 3),
        "runs": {name: [round(rate) for rate in runs] for name, runs in rates.items()},
        "sample": text[:240],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_engine_flags(parser)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--length", type=int, default=512, help="Tokens in each answer.")
    parser.add_argument("--max-string", type=int, help="Give each string this maxLength.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    vocab_size = json.loads((SHAPES / arguments.shape / "config.json").read_text())["vocab_size"]
    with tempfile.TemporaryDirectory() as directory:
        write_tokenizer(directory, vocab_size)
        options = {"skip_tokenizer_init": False, "tokenizer_path": directory} | arguments.options
        with open_engine(arguments.shape, options) as engine:
            line = {
                "shape": arguments.shape,
                "grammar_backend": engine.get_server_info()["grammar_backend"],
                "max_string": arguments.max_string,
                **compare(engine, vocab_size, arguments),
            }
    print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
