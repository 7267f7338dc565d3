"""What the runtime asks of a back end."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from litert_lm.graph import Graph
from litert_lm.graph.pool import Pool

# As a span's token: the one that `pick` chose for the position before, which the host may not have read yet.
PICKED = -1
# As a picked token: the logits were not finite, or the mask and bans left no token.
NOT_FINITE = -1
NONE_ALLOWED = -2


class Span(NamedTuple):
    """Consecutive rows of one cache slot, which holds every position before `start`."""

    slot: int
    start: int
    tokens: Sequence[int]
    # [len(tokens), width], in place of the graph's `embeddings`. All spans of a step have them, or none does.
    embeddings: np.ndarray | None = None
    # [len(tokens), 2]: the first and last position that each row attends to, in place of "all up to its own". Both rise
    # with the rows, enclose the row's own, and end within the span. A cache's window limits them on both sides.
    # This serves an image's tokens that see each other, and an encoder's inputs, packed one after another.
    visible: np.ndarray | None = None


class Pick(NamedTuple):
    """How one row's next token is chosen: penalties and mask, temperature, top-k, then top-p and min-p.

    The draw depends only on the seed, the row's position and the logits. So it is the same alone, in a batch, and when
    the row checks a speculated token.
    """

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 32 bits
    # Penalties count the slot's tokens from `penalty_start` to the row's own.
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_start: int = 0
    # No n-gram of this size that lies at or after `ngram_start` may repeat.
    ngram_size: int = 0
    ngram_start: int = 0
    # uint32 [ceil(vocabulary / 32)]: a set bit allows a token. Never changed once passed, so uploads can be kept.
    mask: np.ndarray | None = None
    # Scoring: choose this token, whatever the logits say.
    forced: int | None = None

    @property
    def penalises(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)


class Picked(NamedTuple):
    token: int
    log_probability: float  # under the model's own distribution, before penalties and temperature


# Blocks until the picks are made. Call it once, and in the order of the steps; or drop it after `Executor.reset`.
PendingPicks: TypeAlias = Callable[[], list[Picked]]


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    backend: str  # "cpu" or "gpu"
    api: str  # such as "numpy" or "Vulkan through wgpu"
    is_software: bool = False
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class ExecutorOptions:
    """The settings that reach a back end, resolved to plain values."""

    capacity: int  # positions in a slot
    prefill_rows: tuple[int, ...] = ()  # row counts to compile for; the largest is `max_rows`. Empty is automatic
    exact: bool = False  # float32 everywhere, the cache included
    ring_caches: bool = True
    release_file_pages: bool = True
    # CPU
    threads: int | None = None
    cache_increment: int = 16
    # GPU
    adapter_name: str = ""
    fuse: bool = True
    int8_activations: bool | None = None
    tuned: bool = True
    share_weights: bool = True
    wait_for_uploads: bool = False
    upload_threads: int | None = None
    compile_threads: int | None = None
    wait_after_submit: bool = False
    short_submissions: bool = False
    cache_dir: Path | None = None
    cache_tuning: bool = True


class Executor(abc.ABC):
    """A graph made ready on a device, with its cache slots. It starts with one slot, and one thread uses it at a time.

    Calls take effect in order, and may return before the device has done the work.
    """

    device_info: DeviceInfo
    max_rows: int  # in a step without logits
    max_logit_rows: int  # in a step with logits
    max_pending: int  # how many `PendingPicks` are worth having unread; 1 where running ahead gains nothing
    slot_count: int

    def __init__(self, graph: Graph, options: ExecutorOptions) -> None:
        self.graph = graph
        self.options = options

    @abc.abstractmethod
    def forward(
        self, spans: Sequence[Span], *, logits: bool, variant: Graph | None = None, activations: bool = False
    ) -> None:
        """Runs one step. A slot has one span at most, and only one row if the graph `goes_row_by_row`.

        `variant` is a graph that shares this one's weights and caches: a rewrite with a LoRA adapter, or a drafter.
        With `activations`, a step with logits keeps the graph's for `read_activations`.
        """

    @abc.abstractmethod
    def pick(self, picks: Sequence[Pick]) -> PendingPicks:
        """Chooses a token for each row of the last step. That of a span's last row becomes its slot's `PICKED`."""

    @abc.abstractmethod
    def read_logits(self) -> np.ndarray:
        """The last step's [rows, vocabulary] logits."""

    def request_logits(self, pools: Sequence[Pool] = ()) -> Callable[[], np.ndarray]:
        """`read_logits`, put off to a call that may come after further steps. Call it once.

        With `pools` it gives a row for each of those, so that far less leaves the device.
        """
        logits = self.read_logits()
        return lambda: np.array([pool.of(logits) for pool in pools]) if pools else logits

    @abc.abstractmethod
    def read_activations(self) -> np.ndarray:
        """The last step's [rows, size] activations."""

    @abc.abstractmethod
    def resize_slots(self, count: int) -> None:
        """Slots below `count` keep their contents. Raises OutOfMemoryError and changes nothing if they do not fit."""

    @abc.abstractmethod
    def copy_slot(self, source: int, target: int, length: int) -> None:
        """Makes `target` as good as `source` for the first `length` positions."""

    @abc.abstractmethod
    def clear_slot(self, slot: int) -> None:
        """Zeroes a slot. Results never depend on this."""

    def can_resume(self, start: int, high_water: int) -> bool:
        """Whether a slot that was written up to `high_water` can still run a span from `start`."""
        return start in (0, high_water) or not self.graph.states

    def prepare(self, rows: int, *, logits: bool, variant: Graph | None = None, activations: bool = False) -> None:  # noqa: B027
        """Compiles what a step of this size needs, so that its first run is not slow."""

    def forget(self, variant: Graph) -> None:  # noqa: B027
        """Frees what only this variant used."""

    def wait(self) -> None:  # noqa: B027
        """Returns when the device has finished all work."""

    def reset(self) -> None:  # noqa: B027
        """Recovers from a call that was interrupted. Slots' contents and unread picks are lost."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the weights and the slots."""
