"""A checkpoint in several files, as Hugging Face saves one. An index beside them says which holds each tensor.

{"metadata": {"total_size": 24}, "weight_map": {"w": "model-00001-of-00002.safetensors"}}
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from restride.errors import FileError
from restride.files.containers.gguf import first_of_split
from restride.files.entry import Contents, TensorEntry
from restride.support.texts import excerpt, text_of

INDEX_SUFFIX = ".index.json"
MOST_INDEX_BYTES = 100_000_000
# The first four are in the order in which transformers looks for them.
_WANTED = (
    "model.safetensors",
    f"model.safetensors{INDEX_SUFFIX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX_SUFFIX}",
)
_WANTED_TOO = (f"*.safetensors{INDEX_SUFFIX}", "*.safetensors", f"*{INDEX_SUFFIX}", "*.gguf")


def read(path: Path, read_shard: Callable[[Path], Contents]) -> Contents:
    """From the index, or from a model's folder, which may also hold just one file of weights."""
    path = _weights_in(path) if path.is_dir() else path
    if not path.name.lower().endswith(INDEX_SUFFIX):
        only = read_shard(path)
        return only._replace(shards=only.shards or {path: only})
    homes, shards = _weight_map(path), dict[Path, Contents]()
    for file in dict.fromkeys(homes.values()):
        if not (path.parent / file).is_file():
            raise FileError(f"{path} names the shard {excerpt(file)}, which is missing. Fetch it again.")
        shards[path.parent / file] = read_shard(path.parent / file)
    for name, file in homes.items():
        if name not in shards[path.parent / file].entries:
            raise FileError(
                f"{path} says that {excerpt(name)!r} is in {excerpt(file)}, where it is not. Fetch both again."
            )
    entries, quantized = dict[str, TensorEntry](), dict[str, TensorEntry]()
    for file_path, shard in shards.items():
        for name in shard.entries.keys() & entries.keys() - homes.keys():
            raise FileError(f"Two shards hold {excerpt(name)!r}, and {path} does not say which counts. Mend it.")
        own = {name: each for name, each in shard.entries.items() if homes.get(name, file_path.name) == file_path.name}
        shards[file_path] = shard._replace(entries=own)
        entries, quantized = entries | own, quantized | dict(shard.quantized)
    return Contents(entries, next((shard.metadata for shard in shards.values()), None), False, quantized, shards, path)


def is_shard(path: Path) -> bool:
    """Return whether the file is only a shard. Any file of a split GGUF model stands for the whole."""
    return path.suffix.lower() != ".gguf" and bool(re.search("-[0-9]+-of-0*([2-9]|[1-9][0-9]+)", path.name))


def _weights_in(folder: Path) -> Path:
    for pattern in (*_WANTED, *_WANTED_TOO):
        found = sorted(each for each in folder.glob(pattern) if not (each.is_dir() or each.name.startswith(".")))
        found = list({first_of_split(each): each for each in reversed(found)}.values())[::-1]
        if len(found) > 1 or (found and is_shard(found[0])):
            raise FileError(
                f"{folder} holds {excerpt(' and '.join(each.name for each in found[:2]))}, and no index says what "
                f"belongs to the model. Name one file, or fetch its model.safetensors{INDEX_SUFFIX}."
            )
        if found:
            return _index_listing(found[0]) or found[0]
    raise FileError(f"{folder} is a folder with no model.safetensors, and no index of shards. Name a file in it.")


def _index_listing(file: Path) -> Path | None:
    """Return the index beside `file` if it lists that file as a shard. Any other is left from an earlier save."""
    index = file.with_name(file.name + INDEX_SUFFIX)
    with contextlib.suppress(FileError):
        if index.is_file() and file.name in _weight_map(index).values():
            return index
    return None


def _weight_map(path: Path) -> Mapping[str, str]:
    text = text_of(path, MOST_INDEX_BYTES)
    try:
        homes = json.loads(text)["weight_map"]
        files = set(map(str.strip, homes.values()))
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        raise FileError(f'{path} is not JSON with a "weight_map" from tensors to files. Fetch it again.') from None
    for file in files:
        if re.search(r"[/\\:\0]", file) or len(file) > 200 or file.lower().endswith(INDEX_SUFFIX):
            raise FileError(f"{path} names {excerpt(file)!r}, which is no shard beside it. Mend it.")
    return dict(homes)
