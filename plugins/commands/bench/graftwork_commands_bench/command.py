"""Checks the flags, runs the one kind of benchmark or the other, and prints the result."""

import asyncio
import json
import sys
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path

from graftwork import Engine
from graftwork.api import Command, ConfigurationError
from graftwork_commands_bench import offline
from graftwork_commands_bench.options import BenchOptions, TrafficOptions
from graftwork_commands_bench.report import VERSION, Report, as_table, summarize
from graftwork_commands_bench.traffic import Traffic
from graftwork_commands_bench.workload import Prompt, dataset_prompts, random_prompts

ASSUMED_VOCAB_SIZE = 32000
CLIENT_OPTIONS = {"model_path", "log_level", "plugins", "disable_plugins", "show_progress"}
RANDOM_ONLY = (
    "prompt_format",
    "input_len",
    "range_ratio",
    "shared_prefix_len",
    "num_prefixes",
    "vocab_size",
)


class Bench(Command):
    def check(self) -> Iterable[str]:
        options: BenchOptions = self.context.options
        self._refuse_unused(options)
        if options.dataset:
            dataset_prompts(options.dataset, options)
        return ()

    @property
    def starts_engine(self) -> bool:
        return self.context.options.url is None

    def run(self) -> int:
        options: BenchOptions = self.context.options
        self._refuse_unused(options)
        _append(options.output_file, "")  # A bad path must not cost a whole run.
        prompts = dataset_prompts(options.dataset, options) if options.dataset else None
        if options.url is None:
            report = self._offline(options, prompts)
        else:
            report = self._online(options.url, options, prompts)
        settings = {name: value for name, value in asdict(options).items() if name != "api_key"}
        report = {"version": VERSION, **report, "settings": settings}
        print(json.dumps(report, indent=2) if options.json else as_table(report))
        _append(options.output_file, json.dumps(report) + "\n")
        for error, count in report.get("errors", {}).items():
            print(f"graftwork: {count} failed: {error}", file=sys.stderr)
        return 1 if report.get("failed") else 0

    def _refuse_unused(self, options: BenchOptions) -> None:
        given = self.context.engine_options
        defaults = BenchOptions()
        changed = {name for name, value in vars(options).items() if value != vars(defaults)[name]}
        if options.url is not None:
            unused = given.keys() - CLIENT_OPTIONS
            _refuse(unused, "can't change a server. Give that to `graftwork serve`.")
        elif given.get("model_path"):
            # The key may come from the environment, for other commands.
            online = {field.name for field in fields(TrafficOptions)} - {"api_key"}
            _refuse(changed & online, "needs --url.")
        else:
            raise ConfigurationError("Give --url to measure a server, or --model for the engine.")
        if not isinstance((options.extra_body or {}).get("sampling_params"), dict | None):
            raise ConfigurationError("sampling_params in --extra-body must be a JSON object.")
        if options.dataset:
            _refuse(changed & set(RANDOM_ONLY), "is for random prompts, not for --dataset.")

    def _online(self, url: str, options: BenchOptions, prompts: list[Prompt] | None) -> Report:
        vocab_size = options.vocab_size or ASSUMED_VOCAB_SIZE
        as_ids = options.prompt_format == "ids"
        traffic = Traffic(url, self.context.engine_options.get("model_path"), options)
        prompts = prompts or random_prompts(options, vocab_size if as_ids else None)
        progress = self.context.engine_options.get("show_progress", sys.stderr.isatty())
        traces = asyncio.run(traffic.measure(prompts, show_progress=progress))
        return {"model": traffic.model, **summarize(traces)}

    def _offline(self, options: BenchOptions, prompts: list[Prompt] | None) -> Report:
        with Engine(**self.context.engine_options) as engine:
            model = engine.model_info
            vocab_size = options.vocab_size or model.vocab_size
            as_ids = options.prompt_format != "text"
            prompts = prompts or random_prompts(options, vocab_size if as_ids else None)
            return {"model": model.served_model_name, **offline.measure(engine, prompts, options)}


def _refuse(names: Iterable[str], reason: str) -> None:
    if problems := [f"--{name.replace('_', '-')} {reason}" for name in sorted(names)]:
        raise ConfigurationError("\n".join(problems))


def _append(path: str | None, text: str) -> None:
    if path is None:
        return
    try:
        with Path(path).expanduser().open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigurationError(f"Can't write --output-file {path}: {error.strerror}.") from None
