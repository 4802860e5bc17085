"""A quantised checkpoint back to plain floats. What no convention accounts for is refused, and never passed through."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from restride.checkpoints.conventions import CONFIG_KEYS, SIDE_FILES, Convention, convention_for, quantization_of
from restride.checkpoints.model import CONFIG, Model
from restride.checkpoints.parts import Parts
from restride.checkpoints.peaks import peak_of
from restride.checkpoints.rewriting import Rewriting
from restride.checkpoints.weights import Weight
from restride.dtypes import DType
from restride.errors import DTypeError, FileError, LayoutError
from restride.files.containers import gguf, kind_of
from restride.files.describing import Description, layout_of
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
# What models keep in f32 whatever their own type. DeepSeek's bias chooses experts by differences that bf16 would lose.
_IN_F32 = ("e_score_correction_bias", "expert_bias", "A_log", "dt_bias", "inv_freq")
_TYPE_KEYS = ("dtype", "torch_dtype")
_GGUF_PIECE = 1 << 21  # elements that the gguf package decodes at once, with temporaries of several times that


def dequantizing(model: Model, dtype: DType) -> tuple[str, Rewriting]:
    """With the name of the method that was found."""
    if dtype not in ("bf16", "f16", "f32"):
        raise DTypeError(f"A model is dequantised to bf16, f16 or f32, and not to {dtype}.")
    plan = Rewriting(model, settings=dict.fromkeys(SIDE_FILES))
    if all(kind_of(path) == ".gguf" for path in model.contents.shards):
        _plan_gguf(plan, dtype)
        return "gguf", plan
    return _plan_by_convention(plan, dtype), plan


class StoredWeight(NamedTuple):
    """A quantised weight of a checkpoint."""

    name: str  # of the plain weight, as in "up_proj.weight"
    tensors: frozenset[str]  # the names of the checkpoint's tensors that store it
    open: Callable[[], Weight]  # maps those tensors and returns the checked weight


def stored_weights(model: Model) -> Iterator[StoredWeight]:
    """Yield each weight that the model's quantisation config accounts for. A model with no such config has none."""
    if (config := quantization_of(model)) is None:
        return
    entries = model.contents.entries
    with _naming(str(model.path)):
        _, convention = convention_for(config)

    def weight_called(name: str) -> Weight:
        return convention.describe(Parts(name, entries)).checked()

    for name, _entry in _weights(entries, convention):
        with _naming(excerpt(name)):
            convention.describe(parts := Parts(name, entries)).checked()
        yield StoredWeight(name, frozenset(parts.used & entries.keys()), functools.partial(weight_called, name))


def _plan_gguf(plan: Rewriting, dtype: DType) -> None:
    for entry in plan.model.contents.members.values():
        if entry.parts:
            _add(plan, entry, entry.name, _of_gguf(entry, dtype))
        elif _type_of(entry) is None:
            raise _unaccounted(entry, "gguf")
        else:
            _pass_on(plan, entry, dtype)


def _plan_by_convention(plan: Rewriting, dtype: DType) -> str:
    model, rest = plan.model, plan.model.contents.members
    if (config := quantization_of(model)) is None:
        raise FileError(
            f"Nothing says that {model.path} is quantised: it has no {CONFIG} with a quantization_config. For one "
            "tensor and its scales, use 'restride convert --scale-tensor'."
        )
    with _naming(str(model.path)):
        method, convention = convention_for(config)
    for name, entry in _weights(model.contents.entries, convention):
        batch, used = _of_convention(name, model.contents.entries, convention, dtype)
        parts = [rest.pop(part) for part in sorted(used) if part in rest]
        _add(plan, max(parts, key=lambda part: part.nbytes, default=entry), name, batch)
    for entry in rest.values():
        module, _, leaf = entry.name.rpartition(".")
        if _OF_ACTIVATIONS.fullmatch(leaf) and (
            math.prod(entry.shape or ()) == 1 or f"{module}.weight" in plan.changed
        ):
            plan.dropped.append(entry.name)
        elif _seems_quantized(entry):
            raise _unaccounted(entry, method)
        else:
            _pass_on(plan, entry, dtype)
    if not plan.changed:
        raise FileError(f"The config of {model.path} says {method}, but none of its tensors is stored so.")
    if (config := model.settings()) is not None:
        has_type = config.keys() & _TYPE_KEYS
        plan.settings[CONFIG] = _plain(config, dtype) | ({} if has_type else {"dtype": dtype.long_name})
    return method


def _add(plan: Rewriting, home: Entry, name: str, batch: Batch) -> None:
    plan.add(home, name, _refusing_overflow(batch))
    plan.changed.append(name)


def _refusing_overflow(batch: Batch) -> Batch:
    """Check the output of `batch` for values that were finite before they were rounded to its type."""

    def run(outputs: Mapping[str, Tensor]) -> None:
        batch.run(outputs)
        for name, out in outputs.items():
            if out.dtype == "f16" and not math.isfinite(peak_of(out)):
                batch.run({name: (exact := Tensor(np.empty(out.shape, np.float32)))})
                if (np.isinf(out.data) & np.isfinite(exact.data)).any():
                    raise DTypeError(f"{excerpt(name)} overflows f16. Use --dtype bf16 or f32.")

    return batch._replace(run=run)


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


def _type_of(entry: Entry) -> DType | None:
    return entry.note.layout.dtype if entry.note else entry.dtype


def _seems_quantized(entry: Entry) -> bool:
    leaf, own = entry.name.rpartition(".")[2], _type_of(entry)
    if own is None or entry.parts or _OF_WEIGHTS.fullmatch(leaf) or "_quantizer." in entry.name:
        return True
    if own.is_integer:
        return own.bits <= 32 and (leaf == "weight" or (len(entry.shape or ()) > 1 and leaf != "bias"))
    return own.family == "float" and own.bits <= 8


def _unaccounted(entry: Entry, method: str) -> FileError:
    return FileError(
        f"{entry}, which is {entry.type_name}{list(entry.shape or ())}, seems to be part of a quantised weight, but "
        f"is none that {method} accounts for, and cannot be passed through. Either the model is not whole, or it uses "
        "a feature that is not decoded, such as scaled activations."
    )


def _pass_on(plan: Rewriting, entry: Entry, dtype: DType) -> None:
    """A tensor that was never quantised."""
    if (own := _type_of(entry)) is None or own.family != "float":
        plan.keep(entry, "not floats")
    elif own == dtype:
        plan.keep(entry, "not quantised")
    elif own == "f32" and entry.name.rpartition(".")[2] in _IN_F32:
        plan.keep(entry, "a tensor that needs f32")
    else:

        def run(outputs: Mapping[str, Tensor]) -> None:
            reorder(source_of(entry).tensor, out=outputs[entry.name])

        layout = Layout(layout_of(entry, Description()).shape, dtype=dtype)
        plan.add(entry, entry.name, _refusing_overflow(Batch({entry.name: layout}, run)))
        plan.converted.append(entry.name)


def _plain(config: Mapping[str, Any], dtype: DType) -> dict[str, Any]:
    """With no quantisation and with this type, also in the configs of its parts."""
    plain = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    for key, value in plain.items():
        if key in _TYPE_KEYS:
            plain[key] = dtype.long_name
        elif key.endswith("_config") and isinstance(value, dict):
            plain[key] = _plain(value, dtype)
    return plain
