"""A real model answers thirty schemas on each backend. With `-s`, prints the docs' table."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from graftwork import Engine
from graftwork.api import RequestError
from tests.support.schemas import SCHEMAS

pytestmark = pytest.mark.full

SAMPLES = 4
PROMPT = "<|im_start|>user\nGive a short example as JSON, of: {}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("backend", "most_refused"), [("xgrammar", 3), ("llguidance", 3), ("outlines", 12)]
)
def test_every_finished_answer_is_valid(smollm, backend, most_refused):
    def finished(name):
        parameters = {"json_schema": json.dumps(SCHEMAS[name]), "temperature": 1, "n": SAMPLES}
        parameters |= {"max_new_tokens": 160, "sampling_seed": 0}
        try:
            results = engine.generate(PROMPT.format(name), parameters)
        except RequestError as error:
            return error
        return [r["text"] for r in results if r["meta_info"]["finish_reason"]["type"] == "stop"]

    options = {"grammar_backend": backend, "grammar_compile_timeout": 120}
    with (
        Engine(model_path=smollm, device="cpu", max_total_tokens=32768, **options) as engine,
        ThreadPoolExecutor(len(SCHEMAS)) as threads,
    ):
        outcomes = dict(zip(SCHEMAS, threads.map(finished, SCHEMAS), strict=True))
    answered = {name: texts for name, texts in outcomes.items() if isinstance(texts, list)}
    for name, outcome in outcomes.items():
        print(f"{backend} | {name} | {len(outcome) if name in answered else outcome}")
    for name, texts in answered.items():
        assert texts, name
        for text in texts:
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(text), SCHEMAS[name], format_checker=checker)
    assert len(SCHEMAS) == 30
    assert len(SCHEMAS) - len(answered) <= most_refused
