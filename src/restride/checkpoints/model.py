"""A model as it lies on disk: its tensors, its config, and the files that come along."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from restride.dtypes import DType
from restride.errors import FileError
from restride.files.containers import shards
from restride.files.entry import Contents
from restride.files.reading import contents_of
from restride.support.texts import text_of

CONFIG = "config.json"
TYPE_KEYS = ("dtype", "torch_dtype")  # under which a config gives its type
MOST_CONFIG_BYTES = 64 << 20
_MODEL_STEMS = ("model", "pytorch_model", "tf_model", "flax_model", "rust_model", "consolidated")
_WEIGHTS = re.compile(
    r"""(?P<stem>.+?)
    (\.(fp16|bf16|fp32|safetensors|[0-9]+))?  # a variant, or the rank of a parallel save
    (-[0-9]+-of-[0-9]+)?                      # a shard
    (\.(fp16|bf16|fp32))?
    \.(safetensors|bin|pth?|ckpt|gguf|onnx|onnx[._]data|h5|msgpack|ot)
    (\.index(\.\w+)?\.json)?""",
    re.IGNORECASE | re.VERBOSE,
)


class Model(NamedTuple):
    path: Path
    folder: Path | None  # None for a file that has no config beside it
    contents: Contents

    @staticmethod
    def at(path: Path) -> Model:
        """From its folder, its index, or its one file of weights."""
        if not os.path.lexists(path):
            raise FileError(f"{path} does not exist. Give the folder of a model that you have downloaded.")
        if not path.is_dir() and shards.is_shard(path):
            raise FileError(f"{path} is only a part of a model. Give its folder, or merge the parts.")
        contents, folder = contents_of(path), path if path.is_dir() else path.parent
        contents = contents if contents.shards else contents._replace(shards={path: contents})
        stands_alone = (
            not (contents.index_path or path.is_dir() or (folder / CONFIG).exists()) or path.suffix.lower() == ".gguf"
        )
        return Model(path, None if stands_alone else folder, contents)

    def settings(self, name: str = CONFIG) -> dict[str, Any] | None:
        """One of its JSON files, if it has that."""
        if self.folder is None or not os.path.lexists(path := self.folder / name):
            return None
        text = text_of(path, MOST_CONFIG_BYTES)
        try:
            if isinstance(found := json.loads(text), dict):
                return found
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path} is not JSON ({error}). Correct it, or fetch it again.") from None
        raise FileError(f"{path} is not a JSON object. Correct it, or fetch it again.")

    def other_files(self, apart_from: Iterable[Path]) -> tuple[list[Path], list[Path]]:
        """Return the other files of the folder, relative to it: those to copy, and those to leave out.

        Hidden files and links to folders are left out, and so are other saves of the model's own weights, which a
        loader might prefer to the new ones. Any other weights, such as a projector's, are part of the model.
        """
        own = {os.path.abspath(each) for each in (*self.contents.shards, self.contents.index_path, *apart_from) if each}

        stems = {*_MODEL_STEMS, *filter(None, map(_stem_of_weights, self.contents.shards))}

        def walk(folder: Path) -> Iterator[Path]:
            for path in sorted(folder.iterdir()):
                if os.path.abspath(path) in own or (path.is_dir() and path.name.startswith(".")):
                    continue
                yield from walk(path) if path.is_dir() and not path.is_symlink() else [path]

        copied, left = list[Path](), list[Path]()
        if (folder := self.folder) is None:
            return copied, left
        for path in walk(folder):
            is_another_save = path.parent == folder and _stem_of_weights(path) in stems
            is_wanted = not (is_another_save or path.name.startswith("."))
            if is_wanted and not path.exists():
                raise FileError(f"{path} is a link to a file that is missing. Fetch it again, or remove the link.")
            (copied if is_wanted and path.is_file() else left).append(path.relative_to(folder))
        return copied, left


def with_dtype(config: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """Return a model's config with another type, also in the configs of its parts."""

    def retyped(settings: Mapping[str, Any]) -> dict[str, Any]:
        parts = {key: retyped(each) for key, each in settings.items() if key.endswith("_config") and type(each) is dict}
        return {**settings, **parts, **dict.fromkeys(settings.keys() & TYPE_KEYS, dtype.long_name)}

    return retyped(config) | ({} if config.keys() & TYPE_KEYS else {"dtype": dtype.long_name})


def _stem_of_weights(path: Path) -> str | None:
    """Return the name that a file of weights shares with its other shards, formats and index.

    >>> [_stem_of_weights(Path(name)) for name in ("model-00001-of-00002.safetensors", "mtp.pt", "vocab.txt")]
    ['model', 'mtp', None]
    """
    match = _WEIGHTS.fullmatch(path.name)
    return match["stem"].lower() if match else None
