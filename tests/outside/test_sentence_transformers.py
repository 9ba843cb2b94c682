"""Embeddings and scores against sentence-transformers itself, which runs in its own environment."""

import json

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from tests.support.encoders import Checkpoint
from tests.support.engines import small_engine
from tests.support.outside_tools import run_tool, tool

pytestmark = pytest.mark.full

TEXTS = ["An oak is a tree.", "", " Zweige und Blätter, 하늘 ", "Roots go deep. " * 200, "[SEP]?"]
PAIRS = [["Which tree has acorns?", text or "No."] for text in TEXTS]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
SCRIPT = """
import json, sys
from sentence_transformers import CrossEncoder, SentenceTransformer

texts, pairs, paths = json.loads(sys.argv[1])
results = {}
for name, path in paths.items():
    model = (CrossEncoder if name == "ranker" else SentenceTransformer)(path, device="cpu")
    results[name] = (model.predict(pairs) if name == "ranker" else model.encode(texts)).tolist()
    model.save(f"saved-{name}")
print(json.dumps(results))
"""


def test_models_match_as_published_and_as_saved_again(tmp_path):
    files = ["*.json", "vocab.txt", "model.safetensors"]
    paths = {
        "embedder": snapshot_download(
            "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files
        ),
        "ranker": snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=files),
    }
    for model_type in ("bert", "qwen3"):
        model = Checkpoint(tmp_path / model_type, model_type)
        model.add_every_module(MODES)
        paths[model_type] = model.path
    python = tool("sentence_transformers") / "python"
    output = run_tool(python, "-c", SCRIPT, json.dumps([TEXTS, PAIRS, paths]), cwd=tmp_path)
    for name, expected in json.loads(output.splitlines()[-1]).items():
        for path in (paths[name], tmp_path / f"saved-{name}"):
            with small_engine(path, is_embedding=True, allow_auto_truncate=True) as engine:
                results = engine.rerank(PAIRS) if name == "ranker" else engine.encode(TEXTS)
            found = [result["embedding"] for result in results]
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=str(path))
