"""Translates the flags of SGLang's two benchmarks into those of `graftwork bench`.

The defaults are SGLang's. A flag that is not listed here is passed on, for `graftwork bench` to
take or to refuse.
"""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from graftwork_hardware_host.network import bracketed

BACKENDS = {
    "sglang": ("generate", 30000),
    "sglang-native": ("generate", 30000),
    "sglang-oai": ("completions", 30000),
    "sglang-oai-chat": ("chat", 30000),
    "vllm": ("completions", 8000),
    "vllm-chat": ("chat", 8000),
    "lmdeploy": ("completions", 23333),
    "lmdeploy-chat": ("chat", 23333),
}
"""The route and the default port of each."""
DATASETS = ("sharegpt", "random", "random-ids", "generated-shared-prefix")


def serving(arguments: Sequence[str]) -> list[str]:
    parser = _parser("sglang.bench_serving")
    parser.add_argument("--backend", choices=BACKENDS, default="sglang")
    parser.add_argument("--base-url")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    parser.add_argument("--model")
    parser.add_argument("--served-model-name")
    parser.add_argument("--tokenizer", help="Not needed, since the server counts the tokens.")
    parser.add_argument("--request-rate", type=float, default=math.inf)
    parser.add_argument("--tokenize-prompt", action="store_true")
    parser.add_argument("--disable-tqdm", action="store_true")
    given, rest = parser.parse_known_args(arguments)
    route, port = BACKENDS[given.backend]
    host = bracketed(given.host)
    flags = _workload(parser, given) | {
        "url": given.base_url or f"http://{host}:{given.port or port}",
        "route": route,
        "model": given.served_model_name or given.model,
        "request-rate": given.request_rate if math.isfinite(given.request_rate) else None,
        "prompt-format": "ids" if given.tokenize_prompt else None,
        "show-progress": "false" if given.disable_tqdm else None,
    }
    return _words(flags) + rest


def offline(arguments: Sequence[str]) -> list[str]:
    parser = _parser("sglang.bench_offline_throughput")
    parser.add_argument("--backend", choices=["engine"])
    parser.add_argument("--result-filename")
    parser.add_argument("--skip-warmup", action="store_true")
    given, rest = parser.parse_known_args(arguments)
    flags = _workload(parser, given) | {
        "output-file": given.result_filename or None,
        "warmup-requests": 0 if given.skip_warmup else None,
    }
    return _words(flags) + rest


def _parser(module: str) -> ArgumentParser:
    parser = ArgumentParser(
        f"python -m {module}",
        description="Runs `graftwork bench`, and takes its flags besides these.",
        allow_abbrev=False,
    )
    parser.add_argument("--dataset-name", "--dataset", choices=DATASETS, default="sharegpt")
    parser.add_argument("--dataset-path")
    parser.add_argument("--num-prompts", "--num-prompt", type=int, default=1000)
    parser.add_argument("--sharegpt-output-len", type=int)
    parser.add_argument("--random-input-len", "--random-input", type=int, default=1024)
    parser.add_argument("--random-output-len", "--random-output", type=int, default=1024)
    parser.add_argument("--random-range-ratio", type=float, default=0.0)
    parser.add_argument("--gsp-num-groups", type=int, default=64)
    parser.add_argument("--gsp-prompts-per-group", type=int, default=16)
    parser.add_argument("--gsp-system-prompt-len", type=int, default=2048)
    parser.add_argument("--gsp-question-len", type=int, default=128)
    parser.add_argument("--gsp-output-len", type=int, default=256)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--extra-request-body")
    return parser


def _workload(parser: ArgumentParser, given: Namespace) -> dict[str, Any]:
    flags = {"seed": given.seed, "extra-body": given.extra_request_body}
    if given.dataset_name == "generated-shared-prefix":
        return flags | {
            "num-prompts": given.gsp_num_groups * given.gsp_prompts_per_group,
            "num-prefixes": given.gsp_num_groups,
            "shared-prefix-len": given.gsp_system_prompt_len,
            "input-len": given.gsp_question_len,
            "output-len": given.gsp_output_len,
        }
    flags["num-prompts"] = given.num_prompts
    if given.dataset_name != "sharegpt":
        return flags | {
            "input-len": given.random_input_len,
            "output-len": given.random_output_len,
            "range-ratio": given.random_range_ratio,
        }
    if not (given.dataset_path and given.sharegpt_output_len):
        parser.error(
            "ShareGPT needs --dataset-path and --sharegpt-output-len here, since nothing is "
            "downloaded or tokenized. Or give --dataset-name random."
        )
    return flags | {"dataset": given.dataset_path, "output-len": given.sharegpt_output_len}


def _words(flags: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items() if value is not None]
