"""The GPU's benchmarks still run, here on a CPU with tiny shapes. Their rates are not looked at."""

import json
import shutil

import pytest

from benchmarks import figures, report
from benchmarks.engines import SHAPES

TINY = {
    "vocab_size": 10240,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", figures.RUNS)
def test_each_run_prints_its_figures(name, tmp_path, capsys):
    shape = SHAPES / figures.SIZES[figures.RUNS[name].size]
    config = json.loads((shape / "config.json").read_text()) | TINY
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert figures.succeeds(name, str(tmp_path), {"device": "cpu"})
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert lines
    assert all(line["figure"] == name for line in lines)


def test_only_runs_with_default_settings_reach_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "PAGE", tmp_path / "page.md")
    shutil.copy(SHAPES.parents[1] / "docs" / "performance.md", report.PAGE)
    cell = {"shape": "llama-3.1-8b", "workload": "batch"}
    runs = [
        cell | {"rate": 1234.4, "options": {}, "prefill_attention": "triton"},
        cell | {"rate": 5, "options": {"quantization": "fp8"}, "prefill_attention": "triton"},
        cell | {"ratio": 0.9},
        {"launch": 1, "seconds": 2.0},
    ]
    (results := tmp_path / "results.jsonl").write_text("\n".join(map(json.dumps, runs)))
    report.update_table([results])
    assert "| llama-3.1-8b | batch | 1,234 |" in report.PAGE.read_text()
