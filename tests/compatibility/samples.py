"""Writes a sample of each stored format's new version: `python -m tests.compatibility.samples`.

A sample that exists is never written again, since it stands for what users have.
"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

from graftwork.cli import main
from graftwork.cli.config import VERSION as CONFIG_VERSION
from graftwork.cli.dispatch import _parser_for
from graftwork.registry import Setup
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import small_engine
from tests.support.mock_server import event, mock_server
from tests.support.tiers import ask, flush, stored_in, tiered_engine
from tools.public_surface.current import FORMAT_VERSIONS

STORED = Path(__file__).parent / "stored"
MODEL = STORED / "model"
PROMPT = list(range(3, 12))
PLAIN = {"skip_tokenizer_init": True, "dtype": "float32"}
FLAGS = ["--device=cpu", "--skip-tokenizer-init", "--dtype=float32"]
CONFIG_FILE = f"""\
version: {CONFIG_VERSION}
model: org/model  # an alias
revision: 007
tp-size: 2
max_running_requests: 64
mem-fraction-static: 0.5
enable-cache-report: true
page-size:
lora-paths: [sql=./sql, chat=./chat]
preferred-sampling-params: {{temperature: 0.7}}
port: 8000
"""


def logprobs(path, **options):
    """Those of `PROMPT`."""
    with small_engine(path, **PLAIN, **options) as engine:
        asked = {"return_logprob": True, "logprob_start_len": 0}
        result = engine.generate(input_ids=PROMPT, sampling_params={"max_new_tokens": 1}, **asked)
    return [entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]]


def engine_with_pages_in(folder):
    return tiered_engine(MODEL, dtype="float32", **stored_in("file", path=str(folder)))


def run_batch(folder):
    flags = [f"--model={MODEL}", "--served-model-name=sample", "--in-process", *FLAGS]
    with chdir(folder):
        return main(["batch", "in.jsonl", "-o", "out.jsonl", "--max-total-tokens=256", *flags])


def run_bench(folder):
    chunk = event({"choices": [{"text": "a"}]})
    last = event({"choices": [{"text": "b", "finish_reason": "length"}]})
    with chdir(folder), mock_server(lambda _: (200, [chunk, last, b"data: [DONE]\n\n"])) as server:
        return main(["bench", "--url", server.url, "--num-prompts=2", "--output-file=runs.jsonl"])


def configured(folder):
    """The options that `graftwork serve` takes from the file, as JSON holds them."""
    setup = Setup({})
    parser = _parser_for(setup, setup.lookup("command", "serve"))
    reading = parser.read(["--config", str(folder / "serve.yaml")])
    reading.require_no_problems()
    del reading.values["config"]
    return json.loads(json.dumps(reading.values))


def write_sharded_state(folder):
    flags = [f"--model={MODEL}", "--quantization=int4", *FLAGS]
    assert main(["shard", str(folder), *flags]) == 0
    assert main(["shard", str(folder / "two-ranks"), "--tp-size=2", *flags]) == 0
    (folder / "expected.json").write_text(json.dumps(logprobs(MODEL, quantization="int4")))


def write_kv_page(folder):
    with engine_with_pages_in(folder) as engine:
        expected, _ = ask(engine, PROMPT)
        flush(engine)
    (folder / "expected.json").write_text(json.dumps(expected))


def write_batch_results(folder):
    """Of a run that was stopped after the first of two requests."""
    body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 2}}
    lines = (
        {"custom_id": name, "method": "POST", "url": "/generate", "body": body} for name in "ab"
    )
    (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert run_batch(folder) == 0
    (folder / "out.jsonl").write_text((folder / "out.jsonl").read_text().splitlines(True)[0])


def write_bench_results(folder):
    assert run_bench(folder) == 0


def write_config_file(folder):
    (folder / "serve.yaml").write_text(CONFIG_FILE)
    (folder / "expected.json").write_text(json.dumps(configured(folder)))


if __name__ == "__main__":
    if not MODEL.exists():
        sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        write_checkpoint(MODEL, tokenizer=False, bos_token_id=1, eos_token_id=2, **sizes)
    for name, version in FORMAT_VERSIONS.items():
        if not (sample := STORED / f"{name}-{version}").exists():
            with tempfile.TemporaryDirectory(dir=STORED) as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                globals()[f"write_{name}"](draft)
                draft.rename(sample)
