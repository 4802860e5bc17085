"""The entry point's hash tables. Each is a Python list of a fixed length, so a new entry may replace an old one."""

from __future__ import annotations

from typing import NamedTuple

from restride.cpu.emit.function import Function, Pointer
from restride.cpu.emit.python import Builtin, Object
from restride.cpu.emit.values import I32, Value
from restride.cpu.entry_abi import WAYS, KeyHeader

_ROTATION = 11
_MULTIPLIER = 0x9E3779B97F4A7C15 - (1 << 64)  # 2**64 divided by the golden ratio


class Key(NamedTuple):
    hash: Value
    length: Value
    words: Pointer

    @staticmethod
    def of(f: Function, words: Pointer, length: Value) -> Key:
        """Hash the words. Each takes only two cycles, since a collision costs no more than a comparison."""
        state = f.variable(0)
        with f.loop(0, length) as k:
            state.value = state.value.intrinsic("fshl", state.value, _ROTATION) + words[k]
        mixed = (state.value ^ state.value >> 32) * _MULTIPLIER
        return Key(mixed ^ mixed >> 32, length, words)

    def write(self, f: Function, place: Pointer) -> Pointer:
        """Write the key with its header, and return the place after it."""
        place.write(KeyHeader(self.hash, self.length))
        f.copy_words(place + len(KeyHeader._fields), self.words, self.length)
        return place + len(KeyHeader._fields) + self.length

    def is_at(self, f: Function, stored: Pointer) -> Value:
        """Return whether these words are the key, as `write` wrote it."""
        header = stored.record(KeyHeader)
        difference = f.variable(header.hash ^ self.hash | header.length ^ self.length)
        with f.when(difference.value.equals(0)), f.loop(0, self.length) as k:
            difference.value |= stored[k + len(KeyHeader._fields)] ^ self.words[k]
        return difference.value.equals(0)

    @property
    def stored_length(self) -> Value:
        return self.length + len(KeyHeader._fields)


class Table(NamedTuple):
    slots: Object
    mask: Value
    none: Value

    def find(self, f: Function, key: Key) -> Object:
        """Return a new reference to the entry with this key, or null if there is none."""
        found, way = f.variable(0), f.variable(0)
        with f.forever() as leave_if:
            entry = self._entry(f, key.hash + way.value)
            with f.when(entry.word.differs(self.none)), f.when(key.is_at(f, entry[0].words())):
                found.value = entry.word
            leave_if(found.value.differs(0))
            entry.release()
            way.value += 1
            leave_if(way.value >= WAYS)
        return Object(f, found.value)

    def store(self, f: Function, entry: Object) -> None:
        """Put an entry in place of the one with its hash, or else in a free slot, or else in place of any other."""
        key_hash = entry[0].words().record(KeyHeader).hash
        free, same = f.variable((entry.word >> 6) % WAYS), f.variable(-1)
        with f.loop(0, WAYS) as ways_tried:
            way = WAYS - 1 - ways_tried  # So that the first free slot is taken.
            other = self._entry(f, key_hash + way)
            free.value = other.word.equals(self.none).select(way, free.value)
            with f.when(other.word.differs(self.none)):
                same.value = other[0].words().record(KeyHeader).hash.equals(key_hash).select(way, same.value)
            other.release()
        slot = key_hash + (same.value < 0).select(free.value, same.value) & self.mask
        f.call("PyList_SetItem", I32, self.slots.address, slot, entry.retained().address)

    def _entry(self, f: Function, position: Value) -> Object:
        return Object.returned_by(f, "PySequence_GetItem", self.slots.address, position & self.mask)


def emit_store(f: Builtin) -> None:
    """Emit `store(table, entry)`, as a method of None."""
    table = f.argument(0)
    Table(table, table.length() - 1, f.instance.word).store(f, f.argument(1))
    f.give(0)
