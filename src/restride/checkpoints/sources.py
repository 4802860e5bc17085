"""The tensors of a model that is to be quantised, under the names that the quantised model gives them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from restride.checkpoints.architectures import Architecture
from restride.errors import FileError
from restride.files.entry import TensorEntry
from restride.files.reading import map_tensor
from restride.tensor import Tensor


class SourceTensor(NamedTuple):
    """A tensor of the checkpoint, or one expert's weight within a stack of `[experts, in, out]`."""

    entry: TensorEntry
    shape: tuple[int, ...]
    window: tuple[Any, ...] | None = None  # of the stack

    def open(self) -> Tensor:
        whole = map_tensor(self.entry).tensor
        return whole if self.window is None else whole[self.window].transpose()


def source_tensors(entries: Mapping[str, TensorEntry], architecture: Architecture) -> dict[str, SourceTensor]:
    tensors = dict[str, SourceTensor]()
    for name, entry in entries.items():
        shape = entry.layout_metadata.layout.shape if entry.layout_metadata else entry.shape or ()
        if parts := architecture.unstacked.get(architecture.pattern_of(name)):
            tensors.update(_experts(entry, shape, list(parts)))
        else:
            tensors[name] = SourceTensor(entry, shape)
    return tensors


def _experts(entry: TensorEntry, shape: tuple[int, ...], parts: list[str]) -> Iterator[tuple[str, SourceTensor]]:
    """Split a stack into a Linear for each expert and each part. The parts lie side by side along the outputs."""
    if len(shape) != 3 or shape[2] % len(parts):
        raise FileError(f"{entry} has the shape {shape}, which is no stack of {' and '.join(parts)} for each expert.")
    count, cols, rows = shape[0], shape[1], shape[2] // len(parts)
    holder = entry.name.rpartition(".")[0]
    for expert in range(count):
        for k, part in enumerate(parts):
            window = expert, slice(None), slice(k * rows, (k + 1) * rows)
            yield f"{holder}.{expert}.{part}.weight", SourceTensor(entry, (rows, cols), window)
