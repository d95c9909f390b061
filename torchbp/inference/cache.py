"""Keeping plans."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from torchbp.backends.collector import no_cycle_collection

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class RecentCache(Generic[Key, Item]):
    """Forgets what was used least recently. Racing threads may make an item twice, but no worse."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._items: dict[Key, Item] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._items

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Key, make: Callable[[], Item]) -> Item:
        item = self._items.pop(key, None)
        if item is None:
            with no_cycle_collection():
                item = make()
            for stale in list(self._items)[: 1 - self._most]:
                self._items.pop(stale, None)
        self._items[key] = item
        return item
