"""Which accesses to memory are ordered. Two that are not, of which one writes, are a race.

The end of a launch orders all threads, and a barrier those of its block. Being in one warp orders nothing.
"""

import numpy as np

_PHASE = 1 << 11
_BLOCK = 1 << 35
_SEVERAL_RANKS = _PHASE - 1


class Clock:
    """Has a stamp for each thread. From the top, that holds its block, the barriers that it has passed, and its rank.

    Each launch has higher numbers for its blocks than the last. The first of them stands for several blocks.
    """

    def __init__(self):
        self.stamps = np.zeros(1, np.int64)

    def start_launch(self, blocks, ranks):
        self._several_blocks = (self.stamps[-1] // _BLOCK + 1) * _BLOCK
        self.stamps = self._several_blocks + (blocks.astype(np.int64) + 1) * _BLOCK + ranks

    def pass_barrier(self, threads):
        self.stamps[threads] += _PHASE

    def unordered(self, earlier, stamps):
        before_barrier = (earlier >= stamps & -_BLOCK) & (earlier < stamps & -_PHASE)
        return (earlier >= self._several_blocks) & (earlier != stamps) & ~before_barrier

    def merged(self, one, other):
        """A stamp for two different threads."""
        return np.where(one ^ other < _BLOCK, other | _SEVERAL_RANKS, self._several_blocks)


class Accesses:
    """The latest reads of a region, or its latest writes. A row is one aligned access of `width` bytes.

    For speed, a stamp covers as many bytes as the narrowest access so far.
    """

    def __init__(self, clock, size_bytes, widest_bytes):
        self._clock = clock
        self._stamp_bytes = widest_bytes
        self._stamps = np.zeros(size_bytes // widest_bytes, np.int64)
        self._claims = np.empty(size_bytes, np.int32)

    def _in_rows(self, width):
        if width < self._stamp_bytes:
            self._stamps = self._stamps.repeat(self._stamp_bytes // width)
            self._stamp_bytes = width
        return self._stamps.reshape(-1, width // self._stamp_bytes)

    def unordered(self, threads, rows, width):
        """For each thread, and each of some equal parts of its row: whether an access there is not ordered with it."""
        return self._clock.unordered(self._in_rows(width).take(rows, axis=0), self._clock.stamps[threads, None])

    def add(self, threads, rows, width):
        # Where threads name the same row, the last assignment stays. They are in order, so two ends tell of them all.
        self._claims[rows] = threads
        last = self._clock.stamps[self._claims[rows], None]
        self._claims[rows[::-1].copy()] = threads[::-1].copy()
        first = self._clock.stamps[self._claims[rows], None]
        stamps = np.where(first == last, last, self._clock.merged(first, last))
        earlier = self._in_rows(width).take(rows, axis=0)
        unordered = self._clock.unordered(earlier, stamps)
        self._in_rows(width)[rows] = np.where(unordered, self._clock.merged(earlier, stamps), stamps)
