import random

import pytest
import regex

from examples.plugins import redact
from graftwork import testing
from graftwork.api import ConfigurationError
from tests.support.engines import small_engine, write_reciter
from tests.support.servers import serve_here


@pytest.mark.full
class TestRedact(testing.DetokenizerContract):
    provider = "redact"
    plugins = [redact]

    def test_a_stream_equals_one_substitution_in_the_whole(self, tokenizer):
        rng = random.Random(0)
        pieces = ["sk-", "hf_", "AKIA", "abcdefgh", "ta", "1234", "5", " ", " ", "-", "é", "\n"]
        hidden = 0
        for _ in range(200):
            text = "x " + "".join(rng.choices(pieces, k=30))
            [ids] = tokenizer.encode([text], add_special_tokens=False)
            expected, count = regex.subn(redact.KEYS_AND_NUMBERS, "[redacted]", text)
            assert self.outcome(ids).text == expected
            hidden += count
        assert hidden > 50


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    chains = b"^Try:sk-ABCDEFGHIJLMNOPQ!", b"~0123456789 ."
    return write_reciter(tmp_path_factory.mktemp("reciter"), *chains)


def test_no_chunk_shows_part_of_a_secret(reciter):
    options = {"detokenizer_backend": "redact", "max_total_tokens": 4096}
    with serve_here(reciter, plugins=[redact], **options) as server:

        def complete(prompt, length, **more):
            call = {"model": "m", "prompt": prompt, "max_tokens": length, "temperature": 0} | more
            chunks = server.openai.completions.create(**call, stream=True)
            streamed = "".join(chunk.choices[0].text for chunk in chunks)
            assert streamed == server.openai.completions.create(**call).choices[0].text
            return streamed

        assert complete("^", 24) == "Try:[redacted]!"
        assert complete("^", 23) == complete("^", 30, stop="!") == "Try:[redacted]"
        assert complete("~", 12) == "[redacted] ."
        assert complete("~", 4) == "0123"


@pytest.mark.full
def test_the_pattern_is_the_operators(reciter):
    options = {"plugins": [redact], "detokenizer_backend": "redact", "redact_with": "*"}
    with small_engine(reciter, **options, redact_pattern="[2-4]+") as engine:
        assert engine.generate("~", {"temperature": 0, "max_new_tokens": 7})["text"] == "01*56"
    with pytest.raises(ConfigurationError, match="redact_pattern"):
        small_engine(reciter, **options, redact_pattern="(")
