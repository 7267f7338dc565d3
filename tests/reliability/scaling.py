"""What ten times the usual prompt, history and batch cost.

python -m tests.reliability.scaling [--backend gpu] [--model PATH]
"""

import argparse
import cProfile
import itertools
import pstats
import tempfile
import timeit
import tracemalloc
from pathlib import Path

import litert_lm as lm
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import BACKENDS, decode, prefilled, random_ids

_seeds = itertools.count()  # so that no run finds another's prefix in the cache


def prompt(engine, tokens):
    with prefilled(engine, random_ids(tokens, next(_seeds))) as session:
        decode(session, 1)


def history(engine, turns):
    with engine.create_conversation(system_message=str(next(_seeds))) as chat:
        for _ in range(turns):
            chat.send_message("And?", max_output_tokens=2)


def batch(engine, prompts):
    engine.generate([f"{next(_seeds):06}" for _ in range(prompts)], max_output_tokens=2)


USUAL = {prompt: 400, history: 12, batch: 16}


def seconds(work):
    return min(timeit.repeat(work, number=1, repeat=5))


def calls(work):
    """Python's work, which unlike time is the same on a busy machine."""
    with cProfile.Profile() as profile:
        work()
    return pstats.Stats(profile).total_calls


def peak_bytes(work):
    """Of Python and numpy."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def growth(engine, job, measure):
    job(engine, USUAL[job])
    return measure(lambda: job(engine, 10 * USUAL[job])) / measure(lambda: job(engine, USUAL[job]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, default="cpu")
    parser.add_argument("--model", help="by default, a tiny random one")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or tiny_checkpoint(Path(folder), "mistral-window")
        with lm.Engine(model, BACKENDS[args.backend], 4096) as engine:
            for job, size in USUAL.items():
                job(engine, 10 * size)  # compiles its steps
                ratios = (f"{each.__name__} x{growth(engine, job, each):.1f}" for each in (seconds, calls, peak_bytes))
                print(f"{job.__name__} of {size} to {10 * size}: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
