"""Keeping plans."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Generic, TypeVar

from torchbp.collector import no_cycle_collection

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")

_clock = count()


class _Entry(Generic[Item]):
    __slots__ = ("item", "used")

    def __init__(self, item: Item) -> None:
        self.item, self.used = item, next(_clock)


class RecentCache(Generic[Key, Item]):
    """Forgets what was used least recently. Racing threads may make an item twice, but no worse."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._items: dict[Key, _Entry[Item]] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._items

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Key, make: Callable[[], Item]) -> Item:
        # An entry never leaves the dict to be moved, so no other thread can miss it meanwhile.
        entry = self._items.get(key)
        if entry is None:
            with no_cycle_collection():
                entry = self._items.setdefault(key, _Entry(make()))
            by_age = sorted(self._items.copy().items(), key=lambda pair: pair[1].used)
            for stale, _ in by_age[: -self._most]:
                self._items.pop(stale, None)
        entry.used = next(_clock)
        return entry.item
