"""A quantised checkpoint back to plain floats. What no convention accounts for is refused, and never passed through."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from restride.checkpoints.conventions import CONFIG_KEYS, SIDE_FILES, Convention, convention_for, quantization_of
from restride.checkpoints.model import CONFIG, Model
from restride.checkpoints.parts import Parts
from restride.checkpoints.rewriting import Rewriting
from restride.dtypes import DType
from restride.errors import DTypeError, FileError, LayoutError
from restride.files.containers import gguf, kind_of
from restride.files.entry import Entry
from restride.files.reading import opened, source_of
from restride.files.writing import Batch
from restride.layout import Layout
from restride.ops.quantize import dequantize
from restride.ops.reorder import reorder
from restride.quantized import Quantized
from restride.tensor import Tensor
from restride.texts import excerpt

_OF_ACTIVATIONS = re.compile(r"(input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point)")
_OF_WEIGHTS = re.compile(
    r"qweight|qzeros|scales|g_idx|absmax|quant_map|SCB|.*pre_quant_scale|.*_(blocks|scales|scale_inv)"
    r"|weight_(packed|scale|zero_point|shape|g_idx|global_scale).*"
)
_GGUF_PIECE = 1 << 21  # elements that the gguf package decodes at once, with temporaries of several times that


def dequantizing(model: Model, dtype: DType) -> tuple[str, Rewriting]:
    """With the name of the method that was found."""
    if dtype not in ("bf16", "f16", "f32"):
        raise DTypeError(f"A model is dequantised to bf16, f16 or f32, and not to {dtype}.")
    plan, rest = Rewriting(model), model.contents.members
    if all(kind_of(path) == ".gguf" for path in model.contents.shards):
        method = "gguf"
        for entry in [each for each in rest.values() if each.parts]:
            _add(plan, rest.pop(entry.name), entry.name, _of_gguf(entry, dtype))
    elif (config := quantization_of(model)) is None:
        raise FileError(
            f"Nothing says that {model.path} is quantised: it has no {CONFIG} with a quantization_config. For one "
            "tensor and its scales, use 'restride convert --scale-tensor'."
        )
    else:
        with _naming(str(model.path)):
            method, convention = convention_for(config)
        for name, entry in _weights(model.contents.entries, convention):
            batch, used = _of_convention(name, model.contents.entries, convention, dtype)
            _add(plan, max(filter(None, map(rest.get, used)), key=lambda each: each.nbytes, default=entry), name, batch)
            for part in used:
                rest.pop(part, None)
    for entry in rest.values():
        _pass_on(plan, entry, dtype, method)
    if not plan.changed and method != "gguf":
        raise FileError(f"The config of {model.path} says {method}, but none of its tensors is stored so.")
    if method != "gguf" and (config := model.settings()) is not None:
        plan.settings[CONFIG] = _plain(config, dtype) | (
            {} if config.keys() & {"dtype", "torch_dtype"} else {"dtype": dtype.long_name}
        )
    plan.settings |= dict.fromkeys(SIDE_FILES)
    return method, plan


def _add(plan: Rewriting, home: Entry, name: str, batch: Batch) -> None:
    plan.add(home, name, batch)
    plan.changed.append(name)


def _weights(entries: Mapping[str, Entry], convention: Convention) -> Iterator[tuple[str, Entry]]:
    for name, entry in entries.items():
        if mark := next(filter(name.endswith, convention.marks), None):
            yield name.removesuffix(mark) + convention.marks[mark], entry


def _of_convention(
    name: str, entries: Mapping[str, Entry], convention: Convention, dtype: DType
) -> tuple[Batch, set[str]]:
    """It is described once to be checked, and again when its turn comes, so that nothing stays mapped meanwhile."""
    with _naming(excerpt(name)):
        shape = convention.describe(parts := Parts(name, entries)).checked().values.shape

    def run(outputs: Mapping[str, Tensor]) -> None:
        convention.describe(Parts(name, entries)).checked().decode(outputs[name])

    return Batch({name: Layout(shape, dtype=dtype)}, run), parts.used


@contextlib.contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except (LayoutError, DTypeError) as error:
        raise FileError(f"{subject} cannot be dequantised. ", *error.words) from None


def _of_gguf(entry: Entry, dtype: DType) -> Batch:
    if entry.refusal:
        raise FileError(entry.refusal)
    return Batch({entry.name: Layout(entry.shape or (), dtype=dtype)}, functools.partial(_decode_gguf, entry))


def _decode_gguf(entry: Entry, outputs: Mapping[str, Tensor]) -> None:
    assert entry.parts
    out, stored = outputs[entry.name], entry.parts.stored["data"]
    if entry.parts.scheme and isinstance(q := opened(entry), Quantized):
        dequantize(q, out=out)
    elif out.layout.size:
        rows, out = source_of(stored).tensor.data.reshape(-1, (stored.shape or ())[-1]), out.reshape(-1, out.shape[-1])
        for start in range(0, len(rows), step := max(1, _GGUF_PIECE // out.shape[1])):
            reorder(gguf.decoded(rows[start : start + step], stored), out=out[start : start + step])


def _pass_on(plan: Rewriting, entry: Entry, dtype: DType, method: str) -> None:
    leaf, own = entry.name.rpartition(".")[2], entry.note.layout.dtype if entry.note else entry.dtype
    if _OF_ACTIVATIONS.fullmatch(leaf) and method != "gguf":
        plan.dropped.append(entry.name)
        return
    is_narrow = own is None or (own.family == "float" and own.bits <= 8) or entry.parts
    is_codes = (
        own
        and own.is_integer
        and own.bits <= 32
        and (leaf == "weight" or (len(entry.shape or ()) > 1 and leaf != "bias"))
    )
    if is_narrow or (method != "gguf" and (is_codes or _OF_WEIGHTS.fullmatch(leaf) or "_quantizer." in entry.name)):
        raise FileError(
            f"{entry}, which is {entry.type_name}{list(entry.shape or ())}, seems to be part of a quantised weight, "
            f"but is none that {method} accounts for, and cannot be passed through. Check that the model is whole."
        )
    is_float = own is not None and own.family == "float"
    plan.keep(entry, "not quantised" if is_float else "not floats", dtype if is_float else None)


def _plain(config: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """With no quantisation and with this type, also in the configs of its parts."""
    return {
        key: dtype.long_name
        if key in ("dtype", "torch_dtype")
        else _plain(value, dtype)
        if key.endswith("_config") and isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in CONFIG_KEYS
    }
