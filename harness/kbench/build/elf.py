"""The symbols that a 64-bit little-endian shared library needs and offers.

pyelftools would first parse the whole hash table of libtorch, which delays every verdict.
"""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

_DYNSYM, _GNU_HASH, _GNU_VERSYM = 11, 0x6FFFFFF6, 0x6FFFFFFF
_SYMBOL = struct.Struct("<IBxH16x")
_GLOBAL = 1
_UNVERSIONED = 1
_MOST_SYMBOLS = 100_000
_LONGEST_NAME = 4096


class Library:
    """Raises ValueError for anything but a shared library. The data need not be trusted."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self._data = data
        if data[:6] != b"\x7fELF\x02\x01":
            raise ValueError("not a shared library")
        table, size, count = self._unpack("<Q10xHH", 0x28)
        sections = [self._unpack("<4xI16xQQI", table + index * size) for index in range(count)]
        self._sections = {kind: (offset, length) for kind, offset, length, _ in sections}
        links = [link for kind, _, _, link in sections if kind == _DYNSYM]
        if not links or links[-1] >= count:
            raise ValueError("not a shared library")
        self._strings = sections[links[-1]][1]

    @classmethod
    def installed(cls, path: Path) -> "Library":
        with path.open("rb") as file:
            return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def defined(self) -> set[str]:
        return {name for _, name, _, section in self._symbols() if section}

    def unresolved(self) -> list[str]:
        """What it needs, apart from what the linker found in a library with versions."""
        versions = self._sections.get(_GNU_VERSYM)
        return [
            name
            for index, name, binding, section in self._symbols()
            if not section
            and binding == _GLOBAL
            and (not versions or self._unpack("<H", versions[0] + 2 * index)[0] <= _UNVERSIONED)
        ]

    def offers(self, name: str) -> bool:
        """Looks the name up as the loader does, since torch's libraries have very many."""
        if _GNU_HASH not in self._sections:
            return name in self.defined()
        start = self._sections[_GNU_HASH][0]
        buckets, first, filters = self._unpack("<III", start)
        digest = 5381
        for byte in name.encode():
            digest = (digest * 33 + byte) & 0xFFFFFFFF
        table = start + 16 + 8 * filters
        (index,) = self._unpack("<I", table + 4 * (digest % max(buckets, 1)))
        while index >= max(first, 1):
            (link,) = self._unpack("<I", table + 4 * (buckets + index - first))
            if link | 1 == digest | 1 and self._symbol(index)[1] == name:
                return True
            index = 0 if link & 1 else index + 1
        return False

    def _symbols(self) -> Iterator[tuple[int, str, int, int]]:
        count = min(self._sections[_DYNSYM][1] // _SYMBOL.size, _MOST_SYMBOLS)
        return map(self._symbol, range(1, count))

    def _symbol(self, index: int) -> tuple[int, str, int, int]:
        offset = self._sections[_DYNSYM][0] + index * _SYMBOL.size
        name, info, section = self._unpack(_SYMBOL.format, offset)
        start = self._strings + name
        text = self._data[start : start + _LONGEST_NAME].partition(b"\0")[0]
        return index, text.decode(errors="replace"), info >> 4, section

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        try:
            return struct.unpack_from(layout, self._data, offset)
        except (struct.error, OverflowError) as error:
            raise ValueError("a damaged shared library") from error
