"""The GPU's memory. It refuses an access that is misaligned, is out of bounds, races, or comes before a copy's wait."""

import itertools

import numpy as np

from tests.ptx.opcodes import Fault, refuse
from tests.ptx.races import Accesses, Clock

WINDOWS = {"global": 0, "shared": 0x51_8000_0000, "local": 0x52_8000_0000, "const": 0x53_8000_0000}
"""What `cvta` adds to make a generic address. Cut to 32 bits, such an address is still no shared one."""

_WIDEST_ACCESS_BYTES = 16
_UNWRITTEN, _WRITTEN, _IN_FLIGHT = range(3)


class Region:
    """An allocation or a variable. `copy_of_thread` says which copy a thread sees, if there are several."""

    def __init__(self, name, space, base, size_bytes, clock, copy_of_thread):
        self.name = name
        self.space = space
        self.base = base
        self.size_bytes = size_bytes
        self._copy_of_thread = copy_of_thread
        # With this padding, each aligned access is one row of the arrays, seen at the access's width.
        self._lead_bytes = base % _WIDEST_ACCESS_BYTES
        self._copy_bytes = (size_bytes // _WIDEST_ACCESS_BYTES + 2) * _WIDEST_ACCESS_BYTES
        shape = (1 if copy_of_thread is None else copy_of_thread[-1] + 1, self._copy_bytes)
        self._data = np.full(shape, 0xFF, np.uint8)
        self._states = np.full(shape, _UNWRITTEN, np.uint8)
        self._reads = Accesses(clock, self._data.size, _WIDEST_ACCESS_BYTES)
        self._writes = Accesses(clock, self._data.size, _WIDEST_ACCESS_BYTES)

    def __str__(self):
        return f"{self.space} memory ({self.name})"

    def for_host(self, address, size_bytes, written=None):
        """A view of the bytes. `written` says whether they count as having a value from now on."""
        offset = address - self.base
        if not 0 <= offset <= self.size_bytes - size_bytes:
            raise Fault(f"The host's copy is out of bounds of {self}.")
        span = slice(self._lead_bytes + offset, self._lead_bytes + offset + size_bytes)
        if written is not None:
            self._states[0, span] = _WRITTEN if written else _UNWRITTEN
        return self._data[0, span]

    def rows(self, threads, offsets, width):
        if self._copy_of_thread is not None:
            offsets = offsets + self._copy_of_thread[threads] * self._copy_bytes
        return (offsets + self._lead_bytes) // width

    def load(self, threads, rows, width):
        states = _take(self._states, rows, width)
        refuse(states == _IN_FLIGHT, threads, f"reads {self} before the wait for its cp.async")
        refuse(self._writes.unordered(threads, rows, width), threads, f"races: it reads what another wrote in {self}")
        self._reads.add(threads, rows, width)
        return _take(self._data, rows, width), states == _UNWRITTEN

    def store(self, threads, rows, values, in_flight=False):
        """Threads may write the same value to one place, as tiles that overlap at an edge do."""
        width = values.shape[1]
        unfinished = _take(self._states, rows, width) == _IN_FLIGHT
        refuse(unfinished, threads, f"writes {self} before the wait for its cp.async")
        refuse(self._reads.unordered(threads, rows, width), threads, f"races: it writes what another read in {self}")
        contested = self._writes.unordered(threads, rows, width)
        clashes = contested.repeat(width // contested.shape[1], axis=1) & (_take(self._data, rows, width) != values)
        self._data.reshape(-1, width)[rows] = values
        clashes |= _take(self._data, rows, width) != values
        refuse(clashes, threads, f"races: another writes a different value to the same place in {self}")
        self._states.reshape(-1, width)[rows] = _IN_FLIGHT if in_flight else _WRITTEN
        self._writes.add(threads, rows, width)

    def land(self, threads, rows, width):
        """Ends stores that were in flight. They count as made now, so other threads need a barrier after this."""
        self._states.reshape(-1, width)[rows] = _WRITTEN
        self._writes.add(threads, rows, width)


def _take(array, rows, width):
    return array.reshape(-1, width).take(rows, axis=0)


class Memory:
    """Regions lie far apart, so no index strays from one into another."""

    def __init__(self):
        self.regions = []
        self.clock = Clock()
        self._global_starts = itertools.count(1 << 44, 1 << 34)
        self._other_starts = itertools.cycle(range(1 << 24, 1 << 31, 1 << 24))

    def allocate(self, name, space, size_bytes, alignment, copy_of_thread=None):
        """At an address that has this alignment and no better one."""
        taken = {region.base >> 24 for region in self.regions}
        starts = self._global_starts if space == "global" else self._other_starts
        start = next(each for each in starts if each >> 24 not in taken)
        self.regions.append(Region(name, space, start + alignment, size_bytes, self.clock, copy_of_thread))
        return self.regions[-1]

    def nearest(self, space, address):
        """The region, and the address of its start in `space`, which is None for a generic address."""
        starts = [
            (region, region.base if space else region.base + WINDOWS[region.space])
            for region in self.regions
            if space in (None, region.space)
        ]
        return min(starts, key=lambda pair: abs(address - pair[1]), default=(None, 0))

    def locate(self, space, threads, addresses, width):
        """For each region that the threads reach: it, which of the threads, and their rows in it."""
        refuse(addresses % width != 0, threads, f"makes a misaligned access of {width} bytes")
        left = np.arange(len(threads))
        while len(left):
            region, start = self.nearest(space, int(addresses[left[0]]))
            offsets = addresses[left] - start
            if region is None or abs(offsets[0]) > region.size_bytes + (1 << 23):
                raise Fault(f"uses {addresses[left[0]]:#x}, which is no {space or 'generic'} address", threads[left[0]])
            inside = (offsets >= 0) & (offsets <= region.size_bytes - width)
            if not inside[0]:
                raise Fault(f"is out of bounds, at byte {offsets[0]} of {region}", threads[left[0]])
            yield region, left[inside], region.rows(threads[left[inside]], offsets[inside], width)
            left = left[~inside]

    def load(self, space, threads, addresses, width):
        """A row of bytes for each thread, and which of them are uninitialised."""
        unwritten = np.empty((len(threads), width), bool)
        values = np.empty((len(threads), width), np.uint8)
        for region, which, rows in self.locate(space, threads, addresses, width):
            values[which], unwritten[which] = region.load(threads[which], rows, width)
        return values, unwritten

    def load_initialised(self, space, threads, addresses, width):
        values, unwritten = self.load(space, threads, addresses, width)
        refuse(unwritten, threads, f"reads uninitialised {space} memory")
        return values

    def store(self, space, threads, addresses, values):
        for region, which, rows in self.locate(space, threads, addresses, values.shape[1]):
            region.store(threads[which], rows, values[which])
