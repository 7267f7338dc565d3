"""How texts or token lists begin."""

from typing import TypeVar

_Items = TypeVar("_Items", str, list[int])


def common_prefix(first: _Items, second: _Items) -> int:
    """How many items they share. It bisects with slices, so that those are compared in C."""
    same, most = 0, min(len(first), len(second))
    while same < most:
        middle = (same + most + 1) // 2
        if first[same:middle] == second[same:middle]:
            same = middle
        else:
            most = middle - 1
    return same


def starting_with(start: list[int], ids: list[int]) -> list[int]:
    """A text may have spelt out the start token, and must not get a second."""
    return ids if ids[: len(start)] == start else start + ids
