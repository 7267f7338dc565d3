"""Times each product's candidate tiles on the device itself, once, and keeps the winners in `cache_dir`."""

import itertools
import logging
import time
from collections.abc import Callable

from litert_lm.backends.webgpu.device import Device
from litert_lm.backends.webgpu.disk_cache import DiskCache
from litert_lm.backends.webgpu.dispatch import Dispatch
from litert_lm.backends.webgpu.driver import Command
from litert_lm.backends.webgpu.lowering import Lowering
from litert_lm.backends.webgpu.program import Arena, Program
from litert_lm.backends.webgpu.shaders import kernels_version
from litert_lm.backends.webgpu.tiling import ProductShape, ProductTile
from litert_lm.backends.webgpu.timing import Stopwatch

logger = logging.getLogger(__name__)

_WAKE_SECONDS = 0.3  # an idle GPU needs this much unbroken work to reach its full clock
_ROUNDS = 4
_MARGIN = 0.98  # a rival must beat the first guess by more than noise does
# One row is timed over many layers, so that weights come from memory and not from a cache. Many rows need only one.
_ONE_ROW_BYTES = 2**27


class Tuner:
    def __init__(self, device: Device, cache: DiskCache, compile_threads: int | None) -> None:
        self._device = device
        self._cache = cache
        self._compile_threads = compile_threads
        self._chosen: dict[ProductShape, ProductTile] = {}
        self._untimed: dict[ProductShape, list[ProductTile]] = {}
        self._trial = 0

    def _key(self, shape: ProductShape, candidates: list[ProductTile]) -> str:
        return f"{kernels_version()} {self._device.identity} {shape} {candidates}"

    def choose(self, shape: ProductShape, candidates: list[ProductTile]) -> ProductTile:
        if shape not in self._chosen and shape not in self._untimed and len(candidates) > 1:
            if (index := self._cache.get(self._key(shape, candidates))) is None:
                self._untimed[shape] = candidates
            else:
                self._chosen[shape] = candidates[int(index)]
        return self._chosen.get(shape) or candidates[min(self._trial, len(candidates) - 1)]

    def lower(self, lower: Callable[[], Lowering], before_timing: Callable[[], None]) -> Lowering:
        """Lowers with tuned tiles, and first times those that it lacks."""
        lowering = lower()
        untimed = {shape: tiles for shape, tiles in self._untimed.items() if shape in lowering.products}
        # Without a place for the results, every start would pay for them, and might choose differently.
        if not untimed or not self._cache.is_writable():
            return lowering
        trials = [lowering]
        try:
            for self._trial in range(1, max(map(len, untimed.values()))):
                trials.append(lower())
        finally:
            self._trial = 0
        work = {
            (shape, index): _sample(trials[index].products[shape], shape)
            for shape, tiles in untimed.items()
            for index in range(len(tiles))
        }
        # The step's other kernels compile alongside.
        everything = itertools.chain(lowering.dispatches, *work.values())
        self._device.pipelines([dispatch.kernel for dispatch in everything], self._compile_threads)
        seconds = self._time(work, lowering.kind.rows, before_timing)
        for shape, tiles in untimed.items():
            best = min(range(len(tiles)), key=lambda index: seconds[shape, index] / (_MARGIN if index else 1))
            logger.debug("Tuned %s: %s", shape, [(tile, seconds[shape, index]) for index, tile in enumerate(tiles)])
            self._cache.put(self._key(shape, tiles), str(best))
            self._chosen[shape] = self._untimed.pop(shape)[best]
        return lower()

    def _time(
        self, work: dict[tuple[ProductShape, int], list[Dispatch]], rows: int, before_timing: Callable[[], None]
    ) -> dict[tuple[ProductShape, int], float]:
        """Products touch only scratch memory, so they can run on whatever is there."""
        arena, stopwatch = Arena(self._device), Stopwatch(self._device)
        programs = {trial: Program(arena, dispatches, rows) for trial, dispatches in work.items()}
        commands = {trial: program.commands(rows) for trial, program in programs.items()}
        before_timing()

        def run(commands: list[Command]) -> float:
            reading = stopwatch.run(commands, timestamps="timestamp-query" in stopwatch.features)
            return reading.gpu if reading.gpu and 0 < reading.gpu < reading.wall else reading.wall

        awake, earlier = time.perf_counter() + _WAKE_SECONDS, self._device.fence()
        while time.perf_counter() < awake:
            for each in commands.values():
                self._device.submit(self._device.encode(each))
            wait, earlier = earlier, self._device.fence()
            wait()
        earlier()
        seconds = dict.fromkeys(work, float("inf"))
        for _ in range(_ROUNDS):
            for trial in work:
                seconds[trial] = min(seconds[trial], run(commands[trial]))
        return seconds


def _sample(products: list[list[Dispatch]], shape: ProductShape) -> list[Dispatch]:
    count = _ONE_ROW_BYTES // (shape.weight_rows * shape.format.row_bytes) if shape.rows == 1 else 1
    return [dispatch for product in products[-max(count, 1) :] for dispatch in product]
