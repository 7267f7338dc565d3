"""How each kernel divides its work, from the problem's shape and the device's limits."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from litert_lm.backends.executor import ExecutorOptions
from litert_lm.backends.webgpu.device import Capabilities
from litert_lm.backends.webgpu.formats import Format
from litert_lm.backends.webgpu.shaders import ceil_div
from litert_lm.backends.webgpu.slots import CacheLayout
from litert_lm.graph import Graph

THREADS = 256  # what every device allows
# Above this many rows, tiles beat reading the weights once for each eight.
FEW_ROWS = 48
# A gated mat-vec with a multiple of this many weight rows in a workgroup makes whole blocks, and can pack them.
GATED_BLOCK_ROWS = 64


class ProductShape(NamedTuple):
    format: Format
    weight_rows: int
    rows: int
    gated: bool


class MatvecTile(NamedTuple):
    operand: str  # "f32" or "i8": what the input is made into
    k_lanes: int
    column_lanes: int
    depth: int
    tokens: int
    fetches_ahead: bool = False  # loads a thread's next blocks before it multiplies these


class MatmulTile(NamedTuple):
    operand: str  # "f32", "i8" or "f16"
    rows: int
    columns: int
    row_depth: int
    column_depth: int
    blocks: int
    splits: int = 1
    padding: int = 1
    side: int = 0  # of a subgroup matrix, where those are used; the depths are then a subgroup's
    subgroup_size: int = 0


ProductTile: TypeAlias = MatvecTile | MatmulTile


class AttendRowTile(NamedTuple):
    threads: int
    heads: int
    lanes: int
    splits: int
    depth: int


class AttendTile(NamedTuple):
    rows: int
    lanes: int
    splits: int
    side: int = 0  # of a subgroup matrix, where those are used
    subgroup_size: int = 0


def _even_share(total: int, most: int) -> int:
    """The share that covers `total` in as few rounds as `most` does, with the least left idle."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


@dataclass(frozen=True)
class Tiler:
    device: Capabilities
    options: ExecutorOptions
    # Picks among a product's candidates, of which the first is the best guess. See tuning.py.
    choose: Callable[[ProductShape, list[ProductTile]], ProductTile] = lambda shape, candidates: candidates[0]

    @property
    def _enough_groups(self) -> int:
        """How many workgroups give each of the device's cores one."""
        return {"DiscreteGPU": 128, "CPU": 4}.get(self.device.kind, 32)

    @property
    def _matrix(self) -> tuple[int, int] | None:
        return None if self.options.exact or self.options.int8_activations else self.device.matrix

    def row_counts(self, graph: Graph) -> list[int]:
        """The row counts that steps are compiled for. A step uses the smallest that holds it."""
        if self.options.prefill_rows:
            return sorted({1, *self.options.prefill_rows})
        # A step's widest value must fit in one buffer, with room for splits.
        widest = max((value.size for value in graph.values if value is not graph.output), default=1)
        most = {"DiscreteGPU": 1024, "CPU": 128}.get(self.device.kind, 256)
        most = max(1, min(most, self.device.max_buffer_bytes // (8 * widest)))
        counts = (1, 4, 16, FEW_ROWS, 128, 256, 512, 1024) if self.options.tuned else (1, 256)
        return sorted({min(count, most) for count in counts})

    def reach(self, end: int) -> int:
        """The context that attention is compiled for: a long one is split more."""
        return self.options.capacity if end > 4096 or not self.options.tuned else min(4096, self.options.capacity)

    def product(self, shape: ProductShape) -> ProductTile:
        tiles = self._matvecs(shape) if shape.rows <= FEW_ROWS else self._matmuls(shape)
        return self.choose(shape, list(dict.fromkeys(tiles)))

    def _operands(self, format: Format) -> list[str]:
        if self.options.exact or not format.scales or format.splits_offsets:
            return ["f32"]
        if self.options.int8_activations is not None:
            return ["i8" if self.options.int8_activations else "f32"]
        return ["i8", "f32"] if self.device.fast_int8 else ["f32"]

    def _matvecs(self, shape: ProductShape) -> Iterator[MatvecTile]:
        format, tokens = shape.format, min(shape.rows, 8)
        operand, *others = self._operands(format)

        def tile(operand: str, column_lanes: int, depth: int, threads: int, ahead: int = 0) -> MatvecTile:
            depth += depth % 2 if shape.gated else 0  # as many rows of each half
            threads = min(threads, self.device.max_threads, self.device.shared_bytes // (6 * depth * tokens))
            k_lanes = _even_share(format.blocks, threads // column_lanes)
            return MatvecTile(operand, k_lanes, column_lanes, depth, tokens, bool(ahead))

        yield from (tile(operand, *sizes) for sizes in self._matvec_sizes(shape, operand))
        yield from (tile(other, *self._matvec_sizes(shape, other)[0]) for other in others)

    def _matvec_sizes(self, shape: ProductShape, operand: str) -> Sequence[tuple[int, ...]]:
        """(column lanes, depth, most threads, and whether to fetch ahead), the best guess first."""
        format, rows_per_core = shape.format, shape.weight_rows // self._enough_groups
        if shape.gated and operand == "i8" and shape.rows <= 4:
            return [(16, 4, 288)] if shape.rows > 1 else [(32, 2, 576), (16, 4, 288), (64, 2, 1024), (32, 4, 576)]
        if shape.rows > 1:
            return [(2 if operand == "i8" else 4, 4, 128)]
        if format.bits > 8:
            return [(4, 2, 256), (8, 2, 512), (2, 2, 128), (4, 4, 256)]
        # So long a row comes from a gate, ready to use, and has blocks enough to fill a workgroup by itself.
        if 2 * format.columns >= 5 * shape.weight_rows and format.blocks > 64:
            return [(2, 1, 256), (2, 2, 256), (4, 1, 256, True), (4, 2, 512), (1, 2, 128)][rows_per_core >= 16 :]
        if rows_per_core >= 256:
            return [(8 if format.blocks <= 64 else 2, 4, 288), (4, 4, 256), (4, 2, 128), (2, 2, 256)]
        # Each workgroup computes the input again, so a core should have about one.
        if rows_per_core >= 32 or format.blocks > 64:
            return [(16, 2, 1024), (8, 4, 512), (8, 2, 512), (2, 4, 256)]
        return [(8, 2, 1024), (8, 3, 512), (4, 2, 256), (8, 4, 512)]

    def row_threads(self, width: int, rows: int) -> int:
        """For rows.wgsl, where a few rows are bound by latency and many by how well the device is filled."""
        most = THREADS if rows > FEW_ROWS else min(self.device.max_threads, self.device.shared_bytes // 32, 1024)
        return 32 * _even_share(ceil_div(width, 128), most // 32)

    def fuses_source(self, shape: ProductShape, tile: ProductTile, words_read: int) -> bool:
        """Whether every workgroup should compute the input row for itself, to spare a dispatch."""
        if not isinstance(tile, MatvecTile) or tile.tokens > 1:
            return False
        groups = ceil_div(shape.weight_rows, tile.column_lanes * tile.depth)
        threads = tile.k_lanes * tile.column_lanes
        shared = shape.format.blocks * 232 + (threads + 7 * tile.column_lanes) * tile.depth * 4 + threads * 4 + 768
        return shared <= self.device.shared_bytes and groups * words_read <= 2**15 * self._enough_groups

    def _matmuls(self, shape: ProductShape) -> Iterator[MatmulTile]:
        tiles = []
        if self._matrix:
            side, subgroup_size = self._matrix
            # Software has subgroups so small that a large tile takes it minutes to compile.
            sizes = (
                [(4, 4, 2, 2, 1)] if self.device.kind == "CPU" else [(8, 8, 2, 4, 2), (12, 8, 3, 4, 2), (8, 8, 4, 4, 1)]
            )
            for *depths, blocks in sizes:
                rows, columns, row_depth, column_depth = (side * depth for depth in depths)
                tiles.append(
                    MatmulTile("f16", rows, columns, row_depth, column_depth, blocks, 1, 0, side, subgroup_size)
                )
        else:
            for operand in self._operands(shape.format):
                if operand == "i8":
                    tiles += [MatmulTile("i8", 64, 64, 8, 4, 2), MatmulTile("i8", 64, 64, 4, 4, 2)]
                else:
                    tiles += [MatmulTile("f32", 64, 64, 8, 4, 1), MatmulTile("f32", 128, 128, 8, 8, 1)]
        fitting = [tile for tile in tiles if _shared_bytes(tile) <= self.device.shared_bytes]
        for tile in fitting or [MatmulTile("f32", 64, 64, 8, 4, 1, padding=0)]:
            yield from (tile._replace(splits=splits) for splits in self._splits(shape, tile))

    def _splits(self, shape: ProductShape, tile: MatmulTile) -> list[int]:
        """Dividing the columns' length makes more workgroups, at the price of a dispatch to sum them."""
        if shape.gated:
            return [1]
        groups = ceil_div(shape.rows, tile.rows) * ceil_div(shape.weight_rows, tile.columns)
        # A core holds about this many workgroups at once.
        resident = (1 if tile.rows > 128 else 2) if tile.side else 9
        wanted = min(12, resident * self._enough_groups // groups)
        rounds = ceil_div(shape.format.blocks, tile.blocks)
        guess = min(wanted, shape.format.blocks // (6 if 2 * groups < self._enough_groups else 24))
        # No split may be empty.
        return [ceil_div(rounds, ceil_div(rounds, max(splits, 1))) for splits in (guess, min(wanted, 4))]

    def attend_row(self, layout: CacheLayout, query_heads: int, rows: int, reach: int) -> AttendRowTile:
        visible = min(layout.window or reach, reach)
        lanes = 8 if layout.quads > 32 else 4
        most_splits = min(ceil_div(visible, THREADS // lanes), 64 if visible > 4096 else 16 if query_heads <= 8 else 8)
        # Heads that share keys share a workgroup, as far as that leaves enough of those.
        heads = max(
            count
            for count in range(1, 5)
            if count == 1
            or (
                query_heads // layout.heads % count == 0
                and rows * query_heads // count * most_splits >= 2 * self._enough_groups
                and count * (layout.quads * 16 + THREADS * 5) <= self.device.shared_bytes // 2
            )
        )
        wanted = ceil_div((2 if visible <= 4096 else 4) * self._enough_groups, rows * query_heads // heads)
        # With one head there is shared memory to spare for more lanes, whose loads cover more of a cache line.
        depth = 2 if heads == 1 and 16 <= layout.quads <= 32 else 1
        return AttendRowTile(THREADS, heads, lanes * depth, min(most_splits, wanted), depth)

    def attend_tile(self, layout: CacheLayout, query_heads: int, rows: int) -> AttendTile:
        side, subgroup_size = self._matrix or (0, 0)
        # Each thread of a subgroup takes two or more of a matrix's scores.
        if side and side**2 >= 2 * subgroup_size and layout.head_size % 8 == 0 and side <= layout.head_size <= 256:
            tile, groups = AttendTile(2 * side, 0, 1, side, subgroup_size), 2 * self._enough_groups
        else:
            # Lanes divide a head's quads among them, so a narrow head has fewer, and more rows.
            roomy = AttendTile(64, 8, 1) if layout.quads <= 24 else AttendTile(32, 16, 1)
            tile = roomy if self.device.shared_bytes >= 24 * 1024 else AttendTile(16, 8, 1)
            groups = 4 * self._enough_groups
        return tile._replace(splits=min(8, ceil_div(groups, ceil_div(rows, tile.rows) * query_heads)))


def _shared_bytes(tile: MatmulTile) -> int:
    row_bytes = {"f32": 128 * tile.blocks, "i8": 48 * tile.blocks, "f16": 64 * tile.blocks + 16}[tile.operand]
    return (tile.rows + tile.padding + tile.columns) * row_bytes
