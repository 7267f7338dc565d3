"""The LoRA adapters that an engine's sessions use."""

import os
import threading
from pathlib import Path

from litert_lm.errors import InvalidArgumentError
from litert_lm.graph import Graph
from litert_lm.runtime.request import Owner


class Adapters:
    """Loads each adapter once, as a variant of the graph, so that sessions which share one also share steps."""

    def __init__(self, graph: Graph, ranks: tuple[int, ...]) -> None:
        self._graph = graph
        self._ranks = ranks
        self._variants: dict[object, Graph] = {}  # the most recently acquired is last
        self._users: dict[Graph, list[Owner]] = {}
        self._lock = threading.RLock()

    def acquire(self, lora_path: str | os.PathLike[str], owner: Owner) -> Graph:
        from litert_lm.loading.lora import adapter_files, apply_adapter, read_adapter

        path = Path(lora_path).expanduser().absolute()
        # A training loop saves new weights under the old name.
        key = tuple((file.resolve(), file.stat().st_mtime_ns, file.stat().st_size) for file in adapter_files(path))
        with self._lock:
            variant = self._variants.pop(key, None)
            if variant is None:
                adapter = read_adapter(path)
                if self._ranks and adapter.rank not in self._ranks:
                    raise InvalidArgumentError(
                        f"The adapter {path} has rank {adapter.rank}, but the engine's settings allow only "
                        f"{list(self._ranks)}. Change lora_rank or supported_lora_ranks."
                    )
                variant = apply_adapter(self._graph, adapter)
            self._variants[key] = variant
            self.share(variant, owner)
        return variant

    def share(self, variant: Graph, owner: Owner) -> None:
        with self._lock:
            self._users[variant] = [owner, *(user for user in self._users.get(variant, ()) if user.live)]

    def take_unused(self) -> list[Graph]:
        """Forgets those that no open session uses, apart from the latest, which is likely to be wanted again."""
        with self._lock:
            older = list(self._variants.items())[:-1]
            unused = {key: graph for key, graph in older if not any(user.live for user in self._users[graph])}
            for key, graph in unused.items():
                del self._variants[key], self._users[graph]
        return list(unused.values())
