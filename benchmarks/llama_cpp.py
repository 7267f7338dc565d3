"""Runs llama.cpp's own benchmark programs. They neither tokenise nor sample, which favours them a little."""

import json
import statistics
import subprocess
from pathlib import Path

TIMEOUT_SECONDS = 120


def _run(folder, program, *arguments):
    command = [str(Path(folder) / program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_SECONDS)
    if done.returncode or "ggml_vulkan: No devices found" in done.stderr:
        raise RuntimeError(f"{program} did not run on the GPU: {done.stderr[-600:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def _best_rates(folder, model, runs, *arguments):
    """By prompt length, the median rate of whichever attention kernel is faster."""
    rates = {}
    for test in _run(folder, "llama-bench", "-m", model, "-o", "jsonl", "-fa", "0,1", "-r", runs, *arguments):
        rates[test["n_prompt"]] = max(rates.get(test["n_prompt"], 0), statistics.median(test["samples_ts"]))
    return rates


def figures(folder, model, parts, prefill, decode, short, runs):
    """Yields what worker.py reports, as far as llama-bench measures it."""
    if {"prefill", "first-token"} & set(parts):
        rates = _best_rates(folder, model, 7 * runs, "-p", f"{prefill},{short}", "-n", 0, "-ub", prefill)
        yield {"prefill_rate": rates[prefill], "first_token_ms": 1000 * short / rates[short]}
    if "decode" in parts:
        yield {"decode_rate": _best_rates(folder, model, runs, "-p", 0, "-n", decode, "-d", prefill)[0]}


def batch_rates(folder, model, sequences, prompt, decode):
    """Tokens a second over all sequences: while decoding, and with the prompts' tokens and time counted too."""
    tests = _run(
        folder, "llama-batched-bench", "-m", model, "-ngl", 99, "-c", sequences * max(256, prompt + decode),
        "-npp", prompt, "-ntg", decode, "-npl", f"{sequences},{sequences}", "--output-format", "jsonl",
    )  # fmt: skip
    best = max(tests, key=lambda test: test["speed_tg"])  # the first compiles shaders
    return best["speed_tg"], best["speed"]
