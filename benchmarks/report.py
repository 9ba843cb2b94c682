"""Puts the rates from `throughput` into the docs' first table, and draws that table's chart."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.workloads import HEADLINE

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")
_COLUMNS = ("Shape", "Workload", "Graftwork", "With FlashInfer", "SGLang", "vLLM", "Ceiling")
_BARS = {"Graftwork": "#1a7f4b", "SGLang": "#8494a7", "vLLM": "#c4ccd6"}

Row = dict[str, str]


def _line(cells: tuple[str, ...]) -> str:
    return f"| {' | '.join(cells)} |"


def update_table(results: list[Path]) -> list[Row]:
    """Only runs with default settings count, though they may have hidden a plugin."""
    lines = PAGE.read_text("utf-8").split("\n")
    first = lines.index(_line(_COLUMNS)) + 2
    last = lines.index("", first)
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[first:last])
    rows = {(row[0], row[1]): dict(zip(_COLUMNS, row, strict=True)) for row in cells}
    for line in (line for path in results for line in path.read_text("utf-8").splitlines()):
        run = json.loads(line)
        row = rows.get((run.get("shape"), run.get("workload")))
        if row and "prefill_attention" in run and set(run["options"]) <= {"disable_plugins"}:
            column = "Graftwork" if run["prefill_attention"] == "triton" else "With FlashInfer"
            row[column] = f"{run['rate']:,.0f}"
    lines[first:last] = [_line(tuple(row.values())) for row in rows.values()]
    PAGE.write_text("\n".join(lines), "utf-8")
    return list(rows.values())


def draw(rows: list[Row]) -> None:
    shapes = list(dict.fromkeys(row["Shape"] for row in rows))
    figure = Figure(figsize=(11, 1.9 * len(shapes)), layout="constrained")
    for axes, row in zip(figure.subplots(len(shapes), len(HEADLINE)).flat, rows, strict=True):
        names = [name for name in _BARS if row[name][0].isdigit()]
        rates = [float(row[name].replace(",", "")) for name in (*names, "Ceiling")]
        bars = axes.barh(names, rates[:-1], color=[_BARS[name] for name in names])
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.bar_label(bars, [row[name] for name in names], padding=3, fontsize=8, bbox=backing)
        axes.axvline(rates[-1], color="black", linestyle=":", linewidth=1)
        axes.set(xlim=(0, rates[-1] * 1.2), ylim=(len(_BARS) - 0.5, -0.5), xticks=[])
        axes.set_title(f"{row['Shape']}: {row['Workload']}", fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Tokens a second on one H100. The dotted line is the ceiling.", fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "graftwork"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="Files of the benchmarks' lines.")
    draw(update_table(parser.parse_args().results))


if __name__ == "__main__":
    main()
