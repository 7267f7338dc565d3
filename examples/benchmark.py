"""Prints a model's start-up, prefill and decode times, and checks the rates against a stopwatch."""

import argparse
import time

import litert_lm as lm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a path or a hub id")
parser.add_argument("--backend", choices=["cpu", "gpu"], help="by default, a hardware GPU if there is one")
parser.add_argument("--prefill-tokens", type=int, default=256)
parser.add_argument("--decode-tokens", type=int, default=64)
args = parser.parse_args()

backend = {"cpu": lm.Backend.CPU(), "gpu": lm.Backend.GPU(), None: None}[args.backend]
settings = lm.Benchmark(args.model, backend, args.prefill_tokens, args.decode_tokens).settings
with lm.Engine(settings) as engine:
    for _ in range(2):  # the first run compiles kernels
        with engine.create_session() as session:
            began = time.perf_counter()
            session.run_prefill(["How are you"])
            prefilled = time.perf_counter()
            session.run_decode()
            decoded = time.perf_counter()
            info = session.get_benchmark_info()
    print(f"{engine.device_info.name} ({engine.device_info.api})\n{info}\n")

for phase, reported, timed in (
    ("Prefill", info.last_prefill_tokens_per_second, args.prefill_tokens / (prefilled - began)),
    ("Decode", info.last_decode_tokens_per_second, args.decode_tokens / (decoded - prefilled)),
):
    print(f"{phase} by a stopwatch: {timed:,.1f} tokens/s ({timed / reported - 1:+.1%})")
