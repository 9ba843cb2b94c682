"""Adapters and drafts together in a small pool, while everything else happens to the engine."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from graftwork.api import RequestError
from tests.support.adapters import MIXED, lora_paths, write_mixed
from tests.support.engines import GREEDY, assert_at_rest, platform_keywords, small_engine, state
from tests.support.reference import LOGPROBS, Reference
from tests.support.speculation import PINNED

OPTIONS = {
    "speculative_algorithm": "STANDALONE",
    "max_loras_per_batch": 2,
    "max_running_requests": 4,
    "max_loaded_loras": 2,
    "max_total_tokens": 96,
    "page_size": 4,
    "chunked_prefill_size": 16,
    "schedule_conservativeness": 0,
    "enable_priority_scheduling": True,
    "enable_memory_saver": True,
    "enable_weights_cpu_backup": True,
}


@pytest.mark.parametrize(
    ("family", "platform", "rounds"),
    [
        ("llama", "cpu", 4),
        pytest.param("gemma2", "cpu", 25, marks=pytest.mark.full),
        pytest.param("llama", "deferred", 6, marks=pytest.mark.full),
    ],
)
def test_every_answer_is_right(tiny_llama, mixed, variant, tmp_path, family, platform, rounds):
    path = tiny_llama if family == "llama" else variant(family)
    references = mixed if family == "llama" else write_mixed(Reference(path), tmp_path)
    names, done = [None, *MIXED], threading.Event()

    def user(seed):
        rng, answers = random.Random(seed), []
        while len(answers) < rounds:
            name = rng.choice(names)
            prompt = [7] * rng.choice([1, 8, 20]) + rng.choices(range(256), k=rng.randrange(4))
            parameters = GREEDY | {"max_new_tokens": rng.randrange(1, 24)}
            parameters |= rng.choice([{}, {"n": 2}, {"min_new_tokens": 1}])
            given = {"lora_path": name, "priority": rng.randrange(30), **LOGPROBS}
            try:
                if rng.random() < 0.3:
                    stream = engine.generate(None, parameters, prompt, stream=True, **given)
                    next(stream)
                    stream.close()
                    continue
                results = engine.generate(None, parameters, prompt, **given)
            except RequestError as error:
                if f"No LoRA adapter named {name!r}" not in str(error):
                    raise
                continue
            answers += [(name, prompt, r) for r in (results if "n" in parameters else [results])]
        return answers

    def operator():
        rng = random.Random(0)
        while not done.wait(0.02):
            engine.pause_generation(rng.choice(["retract", "in_place"]))
            if rng.random() < 0.3:
                engine.release_memory_occupation(rng.choice([["weights"], ["kv_cache"]]))
                engine.resume_memory_occupation()
            engine.continue_generation()
            if rng.random() < 0.3:
                assert engine.update_weights_from_disk(path)[0]
            elif rng.random() < 0.3:
                assert engine.unload_lora_adapter(name := rng.choice(names[1:])).success
                assert engine.load_lora_adapter(name, references[name].path).success

    options = PINNED | OPTIONS | {"lora_paths": lora_paths(references)}
    options |= platform_keywords(platform) | {"speculative_draft_model_path": path}
    with small_engine(path, **options) as engine, ThreadPoolExecutor(7) as threads:
        operating = threads.submit(operator)
        try:
            answers = [each for some in threads.map(user, range(6), timeout=120) for each in some]
        finally:
            done.set()
        operating.result()
        assert state(engine)["avg_spec_accept_length"] > 1
        assert_at_rest(engine)
    for name, prompt, result in answers:
        references[name].assert_matches(prompt, result)
