"""Progress bars for long loads."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

_T = TypeVar("_T")


def with_progress(items: Sequence[_T], label: str) -> Iterable[_T]:
    """Shows a bar on a terminal, once the work has taken a second."""
    if not (items and sys.stderr and sys.stderr.isatty()):
        return items
    from tqdm import tqdm

    return tqdm(items, label, unit="block", delay=1, leave=False)
