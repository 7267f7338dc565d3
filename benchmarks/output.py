"""What every script here does with its results."""

import contextlib
import json
import sys
import tempfile
import time
import traceback
from pathlib import Path

from litert_lm.benchmark.tables import figure


def add_arguments(parser):
    parser.add_argument("--out", type=Path, help="a folder for the results as Markdown and JSON")
    default = Path(tempfile.gettempdir()) / "litert-lm-random-models"
    parser.add_argument("--random-models", type=Path, default=default, help="where random models are written and kept")


@contextlib.contextmanager
def part(name, failures):
    """Reports progress, and notes a failure instead of losing the other figures to it."""
    began = time.perf_counter()
    try:
        yield
    except Exception as error:
        traceback.print_exc(limit=-4)
        failures.append(f"{name}: {' '.join(str(error).split())[-400:]}")
    print(f"[{time.perf_counter() - began:5.1f} s] {name}", file=sys.stderr, flush=True)


def shown(rows):
    """Prints rows as they come, so that a run that is cut short has not been wasted."""
    for row in rows:
        print("   ", " | ".join(map(figure, row)), file=sys.stderr, flush=True)
    return rows


def publish(name, folder, markdown, results):
    """Prints the Markdown, saves both, and returns the exit status."""
    markdown += "".join(f"\n\nFailed: {failure}" for failure in results["failures"]) + "\n"
    print(markdown)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.md").write_text(markdown, encoding="utf-8")
        (folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    return int(bool(results["failures"]))
