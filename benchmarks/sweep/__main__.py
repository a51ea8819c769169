"""`make sweep`: each model's result is a line of a file, so a run that was stopped goes on from there."""

from __future__ import annotations

import argparse
import gc
import json
import os
import random
import sys
from collections import Counter
from pathlib import Path
from typing import Any, get_args

from benchmarks.sweep import per_rank
from benchmarks.sweep.judge import SPECS, Status, judge
from benchmarks.sweep.suites import PER_RANK_SUITES, SUITES, builders


def main() -> int:
    options = _parser().parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    gc.set_threshold(100_000)  # graphs are many small objects, which the default would walk again and again
    options.results = options.results or Path(f"build/sweep-{options.specs}.jsonl")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    lines = options.results.read_text().splitlines() if options.results.exists() else []
    results = {row["model"]: row for row in map(json.loads, lines)}
    is_per_rank = options.specs == "per-rank"
    usual = [suite for suite in SUITES if (suite in PER_RANK_SUITES) == is_per_rank]
    named = dict.fromkeys(name.partition("/")[0] for name in options.models)
    suites = {
        suite: builders(suite) for suite in options.suites or [*filter(SUITES.__contains__, named)] or usual
    }
    models = {name: build for members in suites.values() for name, build in members.items()}
    if unknown := set(options.models) - models.keys():
        sys.exit(f"There is no model {min(unknown)}. Names look like {next(iter(models), 'language/gpt2')}.")
    # In a seeded order, so that the first part of a run is a fair sample.
    for name in options.models or random.Random(0).sample(sorted(models), len(models)):
        if options.models or name not in results or (options.again and results[name]["status"] != "passed"):
            start = sum(os.times()[:4])
            status, why = per_rank.judge(name) if is_per_rank else judge(models[name], SPECS[options.specs])
            seconds = round(sum(os.times()[:4]) - start, 1)
            results[name] = {"model": name, "status": status, "why": why, "cpu_seconds": seconds}
            with options.results.open("a") as stream:
                stream.write(json.dumps(results[name]) + "\n")
            print(_line(results[name]), flush=True)
    rows = {
        suite: [results[name] for name in members if name in results] for suite, members in suites.items()
    }
    print(_table(rows))
    return any(row["status"] in ("wrong", "crashed") for suite_rows in rows.values() for row in suite_rows)


def _line(row: dict[str, Any]) -> str:
    return "\n    ".join([f"{row['model']}: {row['status']}", *row["why"].splitlines()])


def _table(rows: dict[str, list[dict[str, Any]]]) -> str:
    statuses = get_args(Status)
    table = [["suite", *statuses]]
    for suite, suite_rows in rows.items():
        counts = Counter(row["status"] for row in suite_rows)
        table.append([suite, *(str(counts[status]) for status in statuses)])
    return "\n" + "\n".join("".join(f"{cell:>16}" for cell in row) for row in table)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep")
    parser.add_argument("--suites", nargs="+", choices=SUITES)
    parser.add_argument("--models", nargs="+", default=[], metavar="SUITE/NAME", help="run only these, anew")
    parser.add_argument(
        "--specs", choices=[*SPECS, "per-rank"], default="together", help="docs/validation.md describes them"
    )
    parser.add_argument("--again", action="store_true", help="run once more those that did not pass")
    parser.add_argument(
        "--results", type=Path, metavar="FILE", help="by default in build/; delete it to start over"
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
