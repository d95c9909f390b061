"""Handing out ranges of slots, so that the workspace is small and its hot parts are reused."""

from bisect import bisect_left, insort


class Allocator:
    """Best fit, with free neighbours merged."""

    def __init__(self, start: int) -> None:
        self.peak = self._top = start
        self._holes: list[tuple[int, int]] = []  # (size, start), sorted
        self._size_at: dict[int, int] = {}
        self._start_before: dict[int, int] = {}

    def take(self, size: int) -> int:
        index = bisect_left(self._holes, (size, 0))
        if index == len(self._holes):
            self._top += size
            self.peak = max(self.peak, self._top)
            return self._top - size
        start = self._holes[index][1]
        if spare := self._fill(start) - size:
            self._open(start + size, spare)
        return start

    def give_back(self, start: int, size: int) -> None:
        if start + size in self._size_at:
            size += self._fill(start + size)
        if start in self._start_before:
            start = self._start_before[start]
            size += self._fill(start)
        if start + size == self._top:
            self._top = start
        else:
            self._open(start, size)

    def _open(self, start: int, size: int) -> None:
        insort(self._holes, (size, start))
        self._size_at[start], self._start_before[start + size] = size, start

    def _fill(self, start: int) -> int:
        size = self._size_at.pop(start)
        del self._start_before[start + size], self._holes[bisect_left(self._holes, (size, start))]
        return size
