"""The formats of files, one in each module. A format's `read(path)` lists the file's members as `Entry`s, and reads
no more than that needs. An entry says where its bytes lie, or how to fetch them."""

from __future__ import annotations

import contextlib
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from restride.errors import FileError, Option
from restride.files.containers import gguf, npy, npz, onnx, pytorch, raw, safetensors, shards, text
from restride.files.entry import Contents
from restride.files.text_tables import holds_only_numbers

_READERS: dict[str, Callable[[Path], Contents]] = {
    ".npy": npy.read,
    ".npz": npz.read,
    ".safetensors": safetensors.read,
    ".pt": pytorch.read,
    ".gguf": gguf.read,
    ".pb": onnx.read_tensor,
    ".onnx": onnx.read_model,
    "shards": lambda path: shards.read(path, read),
    "text": text.read,
    "raw": raw.read,
}
_SYNONYMS = {".pth": ".pt", ".ckpt": ".pt"}
_UNREAD = {".pkl", ".h5"}
SUFFIXES = {*[kind for kind in _READERS if kind.startswith(".")], *_SYNONYMS, *_UNREAD}

_STARTS = {
    ".gguf": rb"GGUF[\0-\x09]\0\0[\0-\x09]",
    ".safetensors": rb'(?s:....)\0\0\0\0\{\s*"',
    ".pt": rb"PK\x03\x04|\x80\x02\x8a\x0a\x6c\xfc\x9c\x46",  # a zip, or what torch wrote before 1.6
}


def detect_format(path: Path, *, as_bytes: bool = False) -> str:
    """Choose a file's reader by its suffix or, if that names no format, by its magic number.

    So `pytorch_model.bin` is not taken for a raw dump. `as_bytes` overrules a text suffix, every magic number but
    NumPy's, and the suffix `.pb`, which raw dumps are known to have.
    """
    suffix = _SYNONYMS.get(path.suffix.lower(), path.suffix.lower())
    if path.is_dir() or path.name.lower().endswith(shards.INDEX_SUFFIX):
        return "shards"
    if path.stat() and not path.is_file():
        raise FileError(f"{path} is not an ordinary file. Give a file that holds a tensor.")
    if suffix in _UNREAD:
        raise FileError(f"{path}: {suffix} files are not read. Save the tensors as .npz or .safetensors.")
    if suffix in _READERS and not (suffix == ".pb" and as_bytes):
        return suffix
    if raw.note_path(path).exists():
        return "raw"
    if suffix in text.SUFFIXES and not as_bytes:
        return "text"
    with open(path, "rb") as file:
        head = file.read(4096)
    if head.startswith(npy.MAGIC):
        return ".npy"
    if as_bytes:
        return "raw"
    kind = next((kind for kind, start in _STARTS.items() if re.match(start, head)), "raw")
    with contextlib.suppress(zipfile.BadZipFile):
        if head.startswith(b"PK\3\4") and npz.is_one(path):
            return ".npz"
    if kind == "raw" and holds_only_numbers(path):
        raise FileError(
            f"{path} could be numbers in text or raw bytes. To read the numbers, rename it to end in .txt.",
            [" To read the bytes, pass ", Option("as_bytes=True"), "."],
        )
    return kind


def read(path: Path, kind: str | None = None) -> Contents:
    return _READERS[kind or detect_format(path)](path)
