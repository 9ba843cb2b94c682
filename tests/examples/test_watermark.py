import random
import statistics

import pytest

from examples.plugins import watermark
from examples.plugins.watermark import THRESHOLD, score
from graftwork import testing
from graftwork.api import ConfigurationError, RequestError
from tests.support.engines import PROMPT, small_engine
from tests.support.servers import serve_here

KEY = "a secret"
SAMPLED = {"temperature": 1, "max_new_tokens": 100, "ignore_eos": True, "sampling_seed": 0}


@pytest.mark.full
class TestProcessor(testing.LogitProcessorContract):
    provider = "watermark"
    plugins = [watermark]
    options = {"watermark_key": KEY}


@pytest.mark.full
class TestMiddleware(testing.MiddlewareContract):
    provider = "watermark"
    plugins = [watermark]


def test_only_marked_output_is_detected_and_only_with_the_key(tiny_llama):
    with small_engine(tiny_llama, plugins=[watermark], watermark_key=KEY) as engine:
        results = engine.generate(None, SAMPLED, [PROMPT] * 2, logit_processors=[["watermark"], []])
    marked, plain = (result["output_ids"] for result in results)
    assert score(marked, KEY) > THRESHOLD
    assert score(marked[40:], KEY) > THRESHOLD
    assert max(score(plain, KEY), score(marked, "another key")) < THRESHOLD


@pytest.mark.full
def test_an_operator_can_mark_every_request(tiny_llama):
    options = {"watermark_key": KEY, "watermark_all": True}
    with serve_here(tiny_llama, plugins=[watermark], max_total_tokens=4096, **options) as server:
        result = server.call("/generate", input_ids=PROMPT, sampling_params=SAMPLED)
        assert score(result["output_ids"], KEY) > THRESHOLD
        assert KEY not in server.http.get("/server_info").text


@pytest.mark.full
def test_it_is_refused_without_a_key(tiny_llama):
    with pytest.raises(ConfigurationError, match="watermark_key"):
        small_engine(tiny_llama, plugins=[watermark], watermark_all=True)
    engine = small_engine(tiny_llama, plugins=[watermark])
    with engine, pytest.raises(RequestError, match="watermark_key"):
        engine.generate(None, SAMPLED, PROMPT, logit_processors=["watermark"])


def test_unmarked_scores_are_standard_normal_however_repetitive():
    rng = random.Random(0)
    scores = [score(rng.choices(range(1000), k=30) * 10, KEY) for _ in range(300)]
    assert statistics.mean(scores) == pytest.approx(0, abs=0.2)
    assert statistics.stdev(scores) == pytest.approx(1, abs=0.15)
    assert score([], KEY) == 0


@pytest.mark.full
def test_a_real_models_text_is_detected_from_the_text_alone(smollm):
    with small_engine(smollm, plugins=[watermark], watermark_key=KEY) as engine:
        prompts, processors = ["Once upon a time"] * 2, [["watermark"], []]
        texts = [r["text"] for r in engine.generate(prompts, SAMPLED, logit_processors=processors)]
        marked, plain = engine.tokenizer.encode(texts, add_special_tokens=False)
    assert score(marked, KEY) > THRESHOLD > score(plain, KEY)
