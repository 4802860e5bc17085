"""The quantised weights that a checkpoint stores, found by its convention."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from restride.checkpoints.architectures import Role, architecture_of
from restride.checkpoints.conventions import convention_for, quantization_of
from restride.checkpoints.model import Model
from restride.checkpoints.parts import Convention, Parts
from restride.checkpoints.weights import Decodable
from restride.errors import DTypeError, FileError, LayoutError
from restride.support.texts import excerpt
from restride.tensor import Tensor


class StoredWeight(NamedTuple):
    """A quantised weight of a checkpoint. It is mapped only while the result of `open` is alive."""

    name: str  # of the plain weight, as in "up_proj.weight"
    tensors: frozenset[str]  # the names of the checkpoint's tensors that store it
    open: Callable[[], Decodable]  # returns the checked weight, as it is stored
    shape: tuple[int, ...]  # of the plain weight
    is_transposed: bool  # whether the plain weight is the transpose of the stored one, as for GPT-2's Conv1D

    def decode(self, out: Tensor) -> None:
        """Write the plain weight."""
        self.open().decode(out.transpose() if self.is_transposed else out)


def convention_of(model: Model) -> tuple[str, Convention] | None:
    """Return the model's method of quantisation and its convention, or None if its config names no method."""
    if (config := quantization_of(model)) is None:
        return None
    with _naming(str(model.path)):
        return convention_for(config)


def stored_weights(model: Model) -> Iterator[StoredWeight]:
    """Yield each weight that the model's quantisation config accounts for. A model with no such config has none.

    A module that the architecture does not describe is taken for a Linear.
    """
    if (found := convention_of(model)) is None:
        return
    _, convention = found
    entries = model.contents.entries
    architecture = architecture_of(model.settings() or {})
    names = dict.fromkeys(
        name.removesuffix(mark) + suffix
        for name in entries
        for mark, suffix in convention.marks.items()
        if name.endswith(mark)
    )

    def stored(name: str, role: Role | None) -> StoredWeight:
        def open() -> Decodable:
            return convention.describe(Parts(name, entries, role)).checked()

        with _naming(excerpt(name)):
            shape = convention.describe(parts := Parts(name, entries, role)).checked().shape
        is_transposed = role == "conv1d" and convention.transposes_conv1d
        tensors = frozenset(part for part in parts.used if part in entries)
        return StoredWeight(name, tensors, open, shape[::-1] if is_transposed else shape, is_transposed)

    for name in names:
        if convention.selects(Parts(name, entries)):
            yield stored(name, architecture.role_of(name.removesuffix(".weight")) if architecture else None)


@contextlib.contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except (LayoutError, DTypeError) as error:
        raise FileError(f"{subject} cannot be dequantised. ", *error.words) from None
