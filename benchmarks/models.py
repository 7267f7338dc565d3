"""Turns a model's name on a command line into a path, writing random weights where it names a shape."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.random_shapes import CONFIGS

ROOT = Path(__file__).parents[1]
HELP = "a path; a shape such as gemma3-1b, for a random checkpoint; or SHAPE:RECIPE, for a random GGUF file"


def model_path(name, folder):
    shape, _, recipe = name.partition(":")
    if shape not in CONFIGS:
        return Path(name).expanduser().absolute()
    path = Path(folder).absolute() / (f"{shape}-{recipe}.gguf" if recipe else shape)
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        # In a process of its own, to run in parallel, and because a child starts from its parent's peak memory.
        command = [sys.executable, "-m", "benchmarks.random_models", shape, unfinished, *filter(None, [recipe])]
        subprocess.run(command, cwd=ROOT, check=True)
        unfinished.rename(path)
    return path


def model_paths(names, folder):
    """All are written before any is timed, because the host's load moves the figures."""
    names = list(dict.fromkeys(names))
    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(lambda name: model_path(name, folder), names), strict=True))
