"""Quantized files are as accurate here as in llama.cpp."""

import math
import re
from statistics import fmean

import pytest
from huggingface_hub import snapshot_download

from graftwork import Engine
from tests.support import llama_cpp

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

CHUNKS, LENGTH = 8, 512


@pytest.fixture(scope="module")
def plain(smollm, tmp_path_factory):
    source = snapshot_download(smollm, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    return llama_cpp.convert(source, tmp_path_factory.mktemp("perplexity") / "plain.gguf", "bf16")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_perplexity_is_within_a_hundredth(plain, tmp_path, kind):
    file, text = tmp_path / "model.gguf", llama_cpp.sources() / "docs/build.md"
    llama_cpp.run("llama-quantize", plain, file, kind)
    sizes = "-c", str(LENGTH), "--chunks", str(CHUNKS), "--no-escape"
    log = tmp_path / "log"
    llama_cpp.run("llama-perplexity", "-m", file, "-f", text, *sizes, "--log-file", log)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", log.read_text())[1])

    with Engine(model_path=str(file), device="cpu", dtype="bfloat16") as engine:
        assert engine.get_server_info()["kernel_backend"] == "native"
        [ids] = engine.tokenizer.encode([text.read_text("utf-8")])
        # llama.cpp scores the second half of each chunk.
        results = engine.generate(
            input_ids=[ids[n * LENGTH :][:LENGTH] for n in range(CHUNKS)],
            sampling_params={"max_new_tokens": 1},
            return_logprob=True,
            logprob_start_len=LENGTH // 2,
        )
    scores = [entry[0] for r in results for entry in r["meta_info"]["input_token_logprobs"][1:]]
    assert len(scores) == CHUNKS * (LENGTH // 2 - 1)
    ours = math.exp(-fmean(scores))
    print(f"{kind}: {ours:.3f} here, {theirs:.3f} in llama.cpp")
    assert ours == pytest.approx(theirs, rel=0.01)
