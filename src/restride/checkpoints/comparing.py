"""Present a quantised model as the plain weights that it stands for, so that it can be compared with its source."""

from __future__ import annotations

import functools
import math
import tempfile
from pathlib import Path

import numpy as np

from restride.arrays import Array
from restride.checkpoints.conventions import quantization_config
from restride.checkpoints.model import CONFIG, Model
from restride.checkpoints.stored import StoredWeight, stored_weights
from restride.dtypes import DTYPES
from restride.errors import FileError
from restride.files.containers import shards
from restride.files.entry import Contents, QuantizedParts, TensorEntry
from restride.files.memory_maps import reserve
from restride.layout import Layout
from restride.tensor import Tensor


def decode_models(*sides: tuple[Path, Contents]) -> list[Contents] | None:
    """Return each side's contents, with one f32 member in place of the tensors of each quantised weight.

    Return None if the sides should be compared as they are stored. That is the case if no side is a model, or if all
    sides have the same quantisation config and restride cannot decode it.
    """
    models = [_open_model(path, contents) for path, contents in sides]
    if not any(models):
        return None
    try:
        return [
            _decoded_contents(model) if model else contents for model, (_, contents) in zip(models, sides, strict=True)
        ]
    except FileError:
        configs = [quantization_config(model) if model else None for model in models]
        if all(config == configs[0] for config in configs):
            return None
        raise


def _open_model(path: Path, contents: Contents) -> Model | None:
    """Open `path` if it is a model, which means a GGUF file or a whole checkpoint that has a config."""
    is_one_shard = not path.is_dir() and shards.is_shard(path)
    if contents.is_single_tensor or is_one_shard:
        return None
    has_config = ((path if path.is_dir() else path.parent) / CONFIG).exists()
    return Model.open(path) if has_config or path.suffix.lower() == ".gguf" else None


def _decoded_contents(model: Model) -> Contents:
    contents = model.contents
    weights = {weight.name: _decoded_entry(weight, model) for weight in stored_weights(model)}
    return contents._replace(quantized={**contents.quantized, **weights})


def _decoded_entry(weight: StoredWeight, model: Model) -> TensorEntry:
    """Return an entry that decodes the weight to f32 when it is read."""
    shape = weight.shape
    return TensorEntry(
        model.path,
        weight.name,
        start=0,
        nbytes=4 * math.prod(shape),
        type_name="F32",
        dtype=DTYPES["f32"],
        shape=shape,
        fetch=functools.partial(_decode, weight, Layout(shape)),
        parts=QuantizedParts({name: model.contents.entries[name] for name in weight.tensors}),
    )


def _decode(weight: StoredWeight, layout: Layout) -> Array:
    """Decode into a mapped temporary file, because a layer's stacked experts can take tens of gigabytes in f32."""
    with tempfile.NamedTemporaryFile(prefix="restride-") as file:
        reserve(file, layout.nbytes + 1)  # An empty file cannot be mapped.
        memory = np.asarray(np.memmap(file, np.uint8))[: layout.nbytes]
    weight.decode(Tensor(memory, layout))
    return memory
