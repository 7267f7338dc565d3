"""Many mixed requests on several threads: each reply must equal its lone run, and memory must stay flat.

python -m tests.reliability.soak [--requests 10000] [--backend gpu] [--model PATH]
"""

import argparse
import gc
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import litert_lm as lm
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engines import BACKENDS, decode, prefilled, random_ids
from tests.support.executors import executor_of

CASES = 60


def make_case(number):
    chance = random.Random(number)
    prompt = random_ids(chance.choice([1, 40, 150]), number % 3) + random_ids(chance.randint(2, 30), number)[1:]
    config = {
        "sampler_config": chance.choice([None, lm.SamplerConfig(top_k=40, seed=number)]),
        "speculative_decoding_config": lm.SpeculativeDecodingConfig(chance.choice(list(lm.SpeculativeDecodingMode))),
    }
    return prompt, config, chance.choice([1, 4, 16, 48])


def serve(engine, number, cases, expected):
    """Returns whether the reply was right."""
    chance = random.Random(number)
    case = chance.randrange(len(cases))
    prompt, config, count = cases[case]
    with prefilled(engine, prompt, **config) as session:
        ending = chance.choice(["whole", "whole", "cancel", "drop"])
        if ending == "whole":
            return decode(session, count) == expected[case]
        stream = session.run_decode_async(max_output_tokens=count)
        next(stream, None)
        if ending == "cancel":
            threading.Timer(chance.random() / 200, session.cancel_process).start()
            list(stream)
        del stream
        reply = session.token_ids[len(prompt) :]
        return reply == expected[case][: len(reply)]


def resident_megabytes():
    """Only Linux says so this simply."""
    status = Path("/proc/self/status")
    return int(status.read_text().partition("VmRSS:")[2].split()[0]) / 1024 if status.exists() else float("nan")


def live_gpu_objects(device):
    """The buffers, bind groups and command buffers that the driver holds for this process. Only wgpu counts them."""
    if not device or device.driver.name != "wgpu":
        return 0
    gc.collect()
    device.fence()()
    counts = device.driver.api.diagnostics.wgpu_native_counts.get_dict()
    return sum(counts[kind]["count"] for kind in ("Buffer", "BindGroup", "CommandBuffer"))


def soak(engine, requests, threads, cases=CASES, rounds=10):
    """Yields, after each round: wrong replies so far, Python's blocks, resident MB, cache slots, GPU objects."""
    made = [make_case(number) for number in range(cases)]
    expected = []
    for prompt, config, count in made:
        with prefilled(engine, prompt, sampler_config=config["sampler_config"]) as session:
            expected.append(decode(session, count))
    wrong = 0
    with ThreadPoolExecutor(threads) as pool:
        for first in range(rounds):
            right = pool.map(lambda number: serve(engine, number, made, expected), range(first, requests, rounds))
            wrong += list(right).count(False)
            gc.collect()
            executor = executor_of(engine)
            objects = live_gpu_objects(getattr(executor, "device", None))
            yield wrong, sys.getallocatedblocks(), resident_megabytes(), executor.slot_count, objects


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--backend", choices=BACKENDS, default="cpu")
    parser.add_argument("--model", help="by default, a tiny random one with sliding windows")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or tiny_checkpoint(Path(folder), "gemma3")
        with lm.Engine(
            model, BACKENDS[args.backend], 256, activation_data_type=lm.ActivationDataType.FLOAT32
        ) as engine:
            began, rounds = time.monotonic(), []
            for figures in soak(engine, args.requests, args.threads):
                rounds.append(figures)
                line = "{:6.0f} s: {} wrong, {} blocks, {:.1f} MB, {} slots, {} GPU objects"
                print(line.format(time.monotonic() - began, *figures), flush=True)
    _, early_blocks, early_megabytes, _, early_objects = rounds[2]
    wrong, blocks, megabytes, slots, objects = rounds[-1]
    grew = blocks > 1.05 * early_blocks or megabytes > 1.1 * early_megabytes or objects > 1.1 * early_objects
    if wrong or slots > 1 or grew:
        sys.exit("The soak failed.")


if __name__ == "__main__":
    main()
