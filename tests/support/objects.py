"""Reading the symbols of compiled objects, with no tool that is specific to their format."""

import struct
from typing import NamedTuple


class ObjectFile(NamedTuple):
    format: str
    architecture: str
    defined: set[str]  # the symbols that other objects can see
    undefined: set[str]


def read_object(data):
    if data[:4] == b"\x7fELF":
        return _read_elf(data)
    return _read_mach_o(data) if data[:4] == b"\xcf\xfa\xed\xfe" else _read_coff(data)


def undefined_symbols(data):
    return read_object(data).undefined


def writable_sections(elf):
    """Return the names of an ELF object's sections that are writable and not empty."""
    sections = _elf_sections(elf)
    (names,) = struct.unpack_from("<H", elf, 0x3E)
    return {
        _string(elf, sections[names][4] + name) for name, _, flags, _, _, size, *_ in sections if flags & 1 and size
    }


def _string(data, start):
    return data[start : data.index(0, start)].decode()


def _object_file(format, architecture, symbols):
    """`symbols` has the name and the section of each external symbol. An undefined symbol has the section 0."""
    defined = {name for name, section in symbols if section}
    return ObjectFile(format, architecture, defined, {name for name, section in symbols if not section})


def _elf_sections(data):
    (table,) = struct.unpack_from("<Q", data, 0x28)
    size, count = struct.unpack_from("<HH", data, 0x3A)
    return [struct.unpack_from("<IIQQQQIIQQ", data, table + index * size) for index in range(count)]


def _read_elf(data):
    sections = _elf_sections(data)
    _, _, _, _, start, length, strings, *_ = next(section for section in sections if section[1] == 2)
    entries = struct.iter_unpack("<IBBHQQ", data[start : start + length])
    symbols = [(_string(data, sections[strings][4] + name), at) for name, kind, _, at, _, _ in entries if kind >> 4]
    return _object_file("ELF", {62: "x86_64", 183: "aarch64"}[data[0x12]], symbols)


def _read_mach_o(data):
    position = 32
    while (command := struct.unpack_from("<6I", data, position))[0] != 2:  # LC_SYMTAB
        position += command[1]
    _, _, start, count, strings, _ = command
    entries = struct.iter_unpack("<IBBHQ", data[start : start + 16 * count])
    symbols = [(_string(data, strings + name).removeprefix("_"), at) for name, kind, at, _, _ in entries if kind & 1]
    return _object_file("Mach-O", {7: "x86_64", 12: "aarch64"}[data[4]], symbols)


def _read_coff(data):
    machine, _, _, start, count = struct.unpack_from("<HHIII", data)
    strings = start + 18 * count
    symbols = []
    while start < strings:
        short_name, _, section, _, storage, auxiliaries = struct.unpack_from("<8sIhHBB", data, start)
        is_short, offset = struct.unpack("<II", short_name)
        name = short_name.rstrip(b"\0").decode() if is_short else _string(data, strings + offset)
        if storage == 2 and not name.startswith(("__real@", "__xmm@", "__ymm@", "__zmm@")):  # The linker merges these.
            symbols.append((name, section))
        start += 18 * (1 + auxiliaries)
    return _object_file("COFF", {0x8664: "x86_64", 0xAA64: "aarch64"}[machine], symbols)
