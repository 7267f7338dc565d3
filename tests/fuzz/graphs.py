"""Random graphs, on devices that pretend to be of any kind and with any of their tiles, against the CPU.

python -m tests.fuzz.graphs [--seconds 600] [--first SEED] [--driver dawn]
"""

import argparse
import functools
import itertools
import sys
import time
from unittest import mock

import numpy as np

from litert_lm.backends.cpu import CpuExecutor
from litert_lm.backends.executor import ExecutorOptions, Pick, Span
from litert_lm.backends.webgpu import WebGpuExecutor, compiler
from litert_lm.backends.webgpu.adapters import best_adapter
from litert_lm.backends.webgpu.program import Arena
from litert_lm.backends.webgpu.tiling import Tiler
from litert_lm.graph import DType, Graph, KvCache, build
from litert_lm.graph.ggml import SUPERBLOCK
from tests.backends.op_cases import FORMATS, K_TYPES, coded, floats, gain
from tests.support.watchful import WatchfulDevice, plan_apart, poison

_FORMATS = [*FORMATS.values(), coded(4, 16, offsets=True), coded(2, 48), coded(8, 32, offsets=True), coded(4)]
_WIDTHS = [3, 8, 31, 32, 33, 64, 96, 130, 256, 512, 544, 2112]


def one_of(rng, choices):
    return choices[rng.integers(len(choices))]


def random_graph(rng):
    usual_format = one_of(rng, _FORMATS)

    def linear(x, rows):
        make = usual_format if rng.random() < 0.8 else one_of(rng, _FORMATS)
        if x.shape[-1] % SUPERBLOCK == 0 and rng.random() < 0.7:
            make = one_of(rng, list(K_TYPES.values()))
        return build.linear(x, make(rng, rows, x.shape[-1]), floats(rng, rows) if rng.random() < 0.3 else None)

    def norm(x):
        width = x.shape[-1]
        if width > 8 and rng.random() < 0.2:
            return build.layer_norm(x, gain(rng, width), gain(rng, width), 1e-2)
        return build.rms_norm(x, gain(rng, width), 1e-2)

    def centre(x):
        return build.binary("sub", x, build.mean(x) if rng.random() < 0.5 else build.reduce("max", x))

    def bend(x):
        return build.unary(one_of(rng, ["tanh", "silu", "gelu"]), build.add(x, 0.5))

    def maybe(*steps):
        return lambda x: functools.reduce(lambda x, step: step(x) if rng.random() < 0.4 else x, steps, x)

    def feed_forward(x):
        hidden = one_of(rng, _WIDTHS)
        if rng.random() < 0.3:
            both = linear(x, 2 * hidden)
            gate, up = build.narrow(both, 0, hidden), build.narrow(both, hidden, hidden)
        else:
            gate, up = linear(x, hidden), linear(x, hidden)
        return maybe(bend)(build.mul(bend(gate), up))

    def attention(x):
        size, cache_heads = one_of(rng, [2, 6, 16, 32, 40, 64, 72, 80, 96, 256, 512]), one_of(rng, [1, 2, 3])
        heads, frequencies = cache_heads * one_of(rng, [1, 2, 3, 4, 7]), rng.random(rng.integers(1, size // 2 + 1))
        prepare = maybe(bend, norm, lambda x: build.rope(x, frequencies), bend)
        queries, keys, values = (
            prepare(build.reshape(linear(x, count * size), (count, size))) for count in (heads, *[cache_heads] * 2)
        )
        written = build.cache_write(KvCache(cache_heads, size, one_of(rng, [None, 1, 5, 70])), keys, values)
        mixed = build.attention(queries, written, size**-0.5, one_of(rng, [None, 5.0]))
        return build.reshape(mixed, (heads * size,))

    def vectors(x):
        count, width = one_of(rng, [2, 3, 9, 50]), one_of(rng, _WIDTHS[:5])
        each = linear(maybe(norm, bend)(build.reshape(linear(x, count * width), (count, width))), 5)
        return build.reshape(maybe(lambda x: build.transpose(x, (1, 0)))(each), (count * 5,))

    def recurrence(x):
        heads, key_size, size = (one_of(rng, sizes) for sizes in ([1, 3], [3, 16], [5, 40]))
        x = build.convolution(x, floats(rng, rng.integers(2, 6), x.size))
        q, k = (build.mul(norm(build.reshape(linear(x, heads * key_size), (heads, key_size))), 0.2) for _ in range(2))
        decay, strength = (build.unary("sigmoid", linear(x, heads)) for _ in range(2))
        values = build.reshape(linear(x, heads * size), (heads, size))
        return build.reshape(build.delta_rule(q, k, values, build.mul(decay, -1.0), strength), (heads * size,))

    def lookup(x):
        ids = build.cast(build.mul(build.add(build.position(), np.arange(3)), 2), DType.I32)
        found = build.embed(usual_format(rng, 40, one_of(rng, _WIDTHS[:8])), ids)
        return build.concat([build.reshape(found, (found.size,)), x])

    x = build.embed(usual_format(rng, 50, one_of(rng, _WIDTHS[:-1])), build.token())
    earlier = [x := maybe(lambda x: build.mul(x, 4.0))(x)]
    for _ in range(rng.integers(1, 3)):
        earlier.append(entry := maybe(bend, norm, centre, norm, bend)(x))
        inner = one_of(rng, [feed_forward, feed_forward, attention, attention, vectors, lookup, recurrence])(entry)
        earlier.append(branch := maybe(bend, norm)(linear(inner, x.size)))
        earlier.append(x := maybe(bend)(build.add(x, branch)))
    x = maybe(lambda x: build.add(x, one_of(rng, earlier)), norm)(x)
    return Graph(linear(x, one_of(rng, [50, 77, 1100])))


def check(device, seed):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng)
    device.pretend(
        kind=one_of(rng, ["DiscreteGPU", "IntegratedGPU", "CPU"]),
        shared_bytes=min(
            1024 * one_of(rng, [32 if device.capabilities.matrix else 16, 32, 48]),
            device.gpu.limits["max-compute-workgroup-storage-size"],
        ),
        max_threads=one_of(rng, [256, 512, 1024]),
        max_buffers=8,
        fast_math=seed % 5 == 0,
    )
    most = one_of(rng, [1, 3, 4, 13, 48, 49, 130])
    options = ExecutorOptions(
        capacity=one_of(rng, [1, 7, 150, 150, 150]),
        prefill_rows=(most,),
        exact=rng.random() < 0.4,
        fuse=rng.random() < 0.9,
        int8_activations=one_of(rng, [None, None, True, False]),
    )
    choose = functools.cache(lambda shape, count: rng.integers(count))
    tiler = functools.partial(Tiler, choose=lambda shape, tiles: tiles[choose(shape, len(tiles))])
    with mock.patch.object(compiler, "Tiler", tiler), mock.patch.object(Arena, "plan", plan_apart):
        gpu = WebGpuExecutor(graph, options, device)
        try:
            _compare(rng, gpu, CpuExecutor(graph, ExecutorOptions(options.capacity, exact=True)))
        finally:
            gpu.close()


def _compare(rng, gpu, cpu):
    for executor in (gpu, cpu):
        executor.resize_slots(2)
    for storage in [*gpu.slots.caches.values(), *gpu.slots.states.values()]:
        poison(gpu.device, storage.buffer)
    ends, most = [0, 0], gpu.max_rows
    for counts in [(0, most), (0, 1), (most // 3, most // 2), (0, rng.integers(most) + 1), (0, 1)]:
        spans = []
        for slot, count in enumerate(counts):
            if count := min(count, gpu.options.capacity - ends[slot]):
                spans.append(Span(slot, ends[slot], rng.integers(0, 50, count).tolist()))
                ends[slot] += count
        if not spans:
            continue
        for executor in (gpu, cpu):
            executor.forward(spans, logits=True)
        actual, expected = gpu.read_logits(), cpu.read_logits()
        picked = gpu.pick([Pick()] * len(actual))()
        assert (stray := gpu.device.take_stray()) is None, f"{stray} was indexed out of range"
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1).mean()
        # Up to five products in a row round their input to 8 bits, which moves it by about 0.6% each time.
        assert errors.max() < (1e-4 if gpu.options.exact else 0.05), f"an error of {errors.max():.2g}"
        assert [token for token, _ in picked] == actual.argmax(axis=1).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--driver", choices=["wgpu", "dawn"], default="wgpu")
    args = parser.parse_args()
    deadline, failures = time.monotonic() + args.seconds, 0
    for seed in itertools.count(args.first):
        if (seed - args.first) % 20 == 0:  # a device keeps every pipeline
            device = WatchfulDevice(*best_adapter(args.driver))
        try:
            check(device, seed)
        except Exception as error:
            failures += 1
            print(f"Seed {seed}: {error!r:.600}", flush=True)
        if time.monotonic() > deadline:
            print(f"{seed + 1 - args.first} graphs, {failures} failed.")
            sys.exit(failures > 0)


if __name__ == "__main__":
    main()
