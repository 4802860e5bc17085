"""The interface of a convention, and its access to the tensors that store one weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from restride.checkpoints.conventions.config import QuantConfig
from restride.checkpoints.weights import Decodable
from restride.errors import LayoutError
from restride.files.entry import TensorEntry
from restride.files.reading import map_tensor
from restride.ops.contiguous import ascontiguous
from restride.ops.reorder import reorder
from restride.support.texts import excerpt
from restride.tensor import Tensor

FP8_TYPES = ("f8_e4m3", "f8_e5m2", "f8_e4m3fnuz", "f8_e5m2fnuz")
# Globs for the tensors with which a server quantises a Linear's input, its output, and attention.
INPUT_SCALES = ("*.input_scale", "*.input_global_scale", "*.input_zero_point")
OUTPUT_SCALES = ("*.output_scale", "*.output_global_scale", "*.output_zero_point")
KV_SCALES = ("*.[qkv]_scale", "*.[qkv]_global_scale", "*.[qkv]_zero_point", "*.kv_scale", "*.prob_scale")


class Convention(NamedTuple):
    """How a family of checkpoints stores its quantised weights."""

    # Maps the suffix of a tensor that reveals a quantised weight to the suffix of that weight's name.
    marker_suffixes: Mapping[str, str]
    # Returns a weight as views of its tensors.
    describe: Callable[[WeightTensors], Decodable]
    # Globs for the activation scales that the config accounts for. Dequantisation drops these tensors.
    activation_scales: tuple[str, ...] = ()
    # Returns whether a weight that has a marker tensor really is quantised.
    is_quantized: Callable[[WeightTensors], bool] = lambda tensors: True
    # Whether GPT-2's Conv1D, which is [in, out], is stored as a Linear.
    transposes_conv1d: bool = True


class WeightTensors:
    """The tensors that store the weight `name`, looked up by suffix and validated as they are read.

    For `mlp.up.weight`, the suffix "" is that tensor itself, "_scale" is `mlp.up.weight_scale`, ".scales" is
    `mlp.up.scales`, and "..act.scales" is `mlp.act.scales`.
    """

    def __init__(self, name: str, entries: Mapping[str, TensorEntry], role: str | None = None) -> None:
        self.name = name
        self.module = name.removesuffix(".weight")
        self.is_module_weight = name.endswith(".weight")  # false for a stack of experts, which is a bare parameter
        self.role = role  # of the module, if the architecture is known
        self.used: set[str] = set()  # the full names of the tensors that the convention has accounted for
        self._entries = entries

    def _full_name(self, suffix: str) -> str:
        if suffix.startswith(".."):
            return self.module.rpartition(".")[0] + suffix[1:]
        return (self.module if suffix.startswith(".") else self.name) + suffix

    def __contains__(self, suffix: str) -> bool:
        return self._full_name(suffix) in self._entries

    def has_dtype(self, suffix: str, *dtypes: str) -> bool:
        """Return whether the tensor exists and has one of these types."""
        return suffix in self and self._entries[self._full_name(suffix)].dtype in dtypes

    def mark_used(self, suffix: str) -> None:
        """Account for a tensor without reading it. The tensor need not exist."""
        self.used.add(self._full_name(suffix))

    def tensor(self, suffix: str, *dtypes: str, rank: int | None = None) -> Tensor:
        """Return the tensor, mapped and row-major. It must have one of `dtypes`, if any are given."""
        name = self._full_name(suffix)
        entry = self._entries.get(name)
        if entry is None:
            raise LayoutError(f"Its tensor {excerpt(name)!r} is missing.")
        self.used.add(name)
        tensor = map_tensor(entry).tensor
        if (dtypes and tensor.dtype not in dtypes) or rank not in (None, tensor.ndim):
            expected = " or ".join(dtypes)
            if rank is not None:
                expected += f" in {rank} dims"
            raise LayoutError(f"{entry} is {tensor.layout}, where {expected.strip()} is expected.")
        return reorder(tensor) if entry.layout_metadata else tensor

    def scalar(self, suffix: str) -> float:
        """Return the value of a tensor that must hold one finite, non-zero float."""
        first_two = ascontiguous(self.tensor(suffix, "f32", "bf16", "f16"), "f32").reshape(-1)[:2].tolist()
        if len(first_two) != 1 or not 0 < abs(first_two[0]) < math.inf:
            raise LayoutError(f"{excerpt(self._full_name(suffix))!r} must be one finite number, and not 0.")
        return float(first_two[0])

    def matrix_shape(self, suffix: str) -> tuple[int, int]:
        """Return the values of a tensor that must hold the weight's number of rows and columns."""
        sizes = self.tensor(suffix, "s64", "s32").unpack().tolist()
        return QuantConfig({"weight_shape": sizes}).matrix_shape("weight_shape")
