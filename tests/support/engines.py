"""What the Engine's tests share."""

import itertools
import time
from pathlib import Path

from graftwork import Engine
from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint

PROMPT = [5, 6, 7, 8]
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
ENDLESS = {"temperature": 0, "max_new_tokens": None, "ignore_eos": True}
ROOMY = {"json_model_override_args": {"max_position_embeddings": 60000}, "max_total_tokens": 60000}
"""Options under which an `ENDLESS` request outlasts any test."""
PLATFORMS = ("cpu", "deferred")


def small_engine(path, **options):
    defaults = {"device": "cpu", "in_process": True, "max_total_tokens": 4096}
    return Engine(model_path=str(path), **defaults | options)


def platform_keywords(name):
    """For a test that runs on both of `PLATFORMS`."""
    from tests.support.deferred import Deferred

    return Deferred().keywords if name == "deferred" else {"device": "cpu", "in_process": True}


def state(engine):
    return engine.get_server_info()["internal_states"][0]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


def plain_request(engine):
    return engine.generate(input_ids=PROMPT, sampling_params=GREEDY)["output_ids"]


def assert_at_rest(engine):
    """Nothing is left running, a plain request succeeds, and every page is accounted for."""
    assert len(plain_request(engine)) == GREEDY["max_new_tokens"]
    now = state(engine)
    assert (now["num_running_reqs"], now["num_waiting_reqs"], now["num_used_pages"]) == (0, 0, 0)
    assert now["num_free_pages"] + now["num_cached_pages"] == now["num_pages"]


def write_reciter(path, *chains, vocab_size=VOCAB_SIZE, **options):
    """A Llama that follows each id of a chain with the next, and any other id with itself."""
    import torch
    from safetensors.torch import load_file, save_file

    pairs = [pair for chain in chains for pair in itertools.pairwise(chain)]
    following = dict(pairs)
    assert len(following) == len(set(pairs)), "an id can have only one successor"
    sizes = {"vocab_size": vocab_size, "hidden_size": vocab_size, "num_hidden_layers": 1}
    file = Path(write_checkpoint(path, **sizes, **options), "model.safetensors")
    tensors = {name: torch.zeros_like(tensor) for name, tensor in load_file(file).items()}
    tensors["model.embed_tokens.weight"] = torch.eye(vocab_size)
    tensors["model.norm.weight"] += 1
    for token in range(vocab_size):
        tensors["lm_head.weight"][following.get(token, token), token] = 2
    save_file(tensors, file)
    return str(path)
