"""How each kernel divides its work, from the problem's shape and the device's limits."""

from dataclasses import dataclass
from typing import NamedTuple

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.backends.webgpu.device import Capabilities
from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.backends.webgpu.slots import CacheLayout
from litert_lm.backends.webgpu.weights import Format
from litert_lm.graph import Graph

THREADS = 256  # what every device allows


class MatvecTile(NamedTuple):
    k_lanes: int
    column_lanes: int
    depth: int
    tokens: int
    operand: str = "f32"


class MatmulTile(NamedTuple):
    operand: str  # "f32", "i8" or "f16": what rows.wgsl makes of the input
    rows: int
    columns: int
    row_depth: int
    column_depth: int
    blocks: int
    splits: int = 1
    padding: int = 1
    side: int = 0  # of a subgroup matrix, where those are used; the depths are then a subgroup's
    subgroup_size: int = 0


class AttendRowTile(NamedTuple):
    threads: int
    heads: int
    lanes: int
    splits: int


class AttendTile(NamedTuple):
    rows: int
    lanes: int
    splits: int
    side: int = 0  # of a subgroup matrix, where those are used
    subgroup_size: int = 0


@dataclass(frozen=True)
class Tiler:
    device: Capabilities
    options: ExecutorOptions

    # Above this many rows, tiles beat reading the weights once for each eight.
    FEW_ROWS = 48

    @property
    def enough_groups(self) -> int:
        """How many workgroups keep the device busy."""
        return {"DiscreteGPU": 128, "CPU": 4}.get(self.device.kind, 32)

    @property
    def _matrix(self) -> tuple[int, int] | None:
        return None if self.options.exact or self.options.int8_activations else self.device.matrix

    def row_counts(self, graph: Graph) -> list[int]:
        """The row counts that steps are compiled for. A step uses the smallest that holds it."""
        if self.options.prefill_rows:
            return sorted({1, *self.options.prefill_rows})
        # A step's widest value must fit in one buffer, with room for attention's splits.
        widest = max((value.size for value in graph.values if value is not graph.output), default=1)
        most = min(
            {"DiscreteGPU": 1024, "CPU": 128}.get(self.device.kind, 256), self.device.max_buffer_bytes // (8 * widest)
        )
        counts = (1, 4, 16, 48, 128, 256, 512, 1024) if self.options.tuned else (1, 256)
        return sorted({min(count, max(most, 1)) for count in counts})

    def reach(self, end: int) -> int:
        return self.options.capacity if end > 4096 or not self.options.tuned else min(4096, self.options.capacity)

    def product(self, format: Format, weight_rows: int, rows: int, gated: bool) -> MatvecTile | MatmulTile:
        if rows <= self.FEW_ROWS:
            return self._matvec(format, weight_rows, rows, gated)
        return self._matmul(format, weight_rows, rows, gated)

    def _uses_int8(self, format: Format) -> bool:
        wanted = self.device.fast_int8 if self.options.int8_activations is None else self.options.int8_activations
        return (
            wanted and not self.options.exact and bool(format.scales) and not (format.splits_blocks and format.offsets)
        )

    def _matvec(self, format: Format, weight_rows: int, rows: int, gated: bool) -> MatvecTile:
        tokens, int8 = min(rows, 8), self._uses_int8(format)
        wide = weight_rows >= 32 * self.enough_groups
        depth = 2 if format.bits > 8 or (not wide and tokens == 1) else 4
        column_lanes = 16 if gated and int8 and depth == 4 else 8 if wide or format.blocks <= 64 else 2
        threads = min(self.device.max_threads, 576, self.device.shared_bytes // (6 * depth * tokens))
        k_lanes = ceil_div(format.blocks, ceil_div(format.blocks, threads // column_lanes))
        return MatvecTile(k_lanes, column_lanes, depth, tokens, "i8" if int8 else "f32")

    def fuses_source(self, format: Format, weight_rows: int, tile: MatvecTile | MatmulTile, words_read: int) -> bool:
        """Whether every workgroup should compute the input row for itself, to spare a dispatch."""
        if not isinstance(tile, MatvecTile) or tile.tokens > 1:
            return False
        groups = ceil_div(weight_rows, tile.column_lanes * tile.depth)
        threads = tile.k_lanes * tile.column_lanes
        shared = format.blocks * 184 + (threads + tile.column_lanes) * tile.depth * 4 + threads * 4 + 512
        return shared <= self.device.shared_bytes and groups * words_read <= 2**16 * self.enough_groups

    def _matmul(self, format: Format, weight_rows: int, rows: int, gated: bool) -> MatmulTile:
        if self._matrix:
            side, subgroup_size = self._matrix
            tile = MatmulTile("f16", 8 * side, 8 * side, 2 * side, 4 * side, 2, side=side, subgroup_size=subgroup_size)
        elif self._uses_int8(format):
            tile = MatmulTile("i8", 64, 64, 8, 4, 2)
        else:
            tile = MatmulTile("f32", 64, 64, 8, 4, 1, padding=int(self.device.shared_bytes > 2**14))
        return tile

    def attend_row(self, layout: CacheLayout, query_heads: int, rows: int, reach: int) -> AttendRowTile:
        visible = min(layout.window or reach, reach)
        lanes = 8 if layout.quads > 32 else 4
        most_splits = ceil_div(visible, THREADS // lanes)
        group_size = query_heads // layout.heads
        heads = max(
            count
            for count in range(1, 5)
            if group_size % count == 0
            and (count == 1 or rows * query_heads // count * min(most_splits, 16) >= self.enough_groups)
            and (count == 1 or count * (layout.quads * 16 + THREADS * 5) <= self.device.shared_bytes // 2)
        )
        splits = min(
            most_splits, 16 if visible <= 4096 else 32, ceil_div(2 * self.enough_groups, rows * query_heads // heads)
        )
        return AttendRowTile(THREADS, heads, lanes, splits)

    def attend_tile(self, layout: CacheLayout, query_heads: int, rows: int) -> AttendTile:
        if self._matrix and layout.head_size % (2 * self._matrix[0]) == 0 and layout.head_size <= 256:
            side, subgroup_size = self._matrix
            splits = min(8, ceil_div(4 * self.enough_groups, ceil_div(rows, 2 * side) * query_heads))
            return AttendTile(2 * side, 0, splits, side, subgroup_size)
        tile_rows, lanes = (32, 16) if self.device.shared_bytes > 2**14 else (16, 8)
        return AttendTile(
            tile_rows, lanes, min(8, ceil_div(4 * self.enough_groups, ceil_div(rows, tile_rows) * query_heads))
        )
