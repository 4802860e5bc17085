"""The plan that turns a quantised checkpoint into plain floats.

A tensor is decoded, dropped because the config accounts for it, or passed on. One that seems to belong to a quantised
weight and is none of these is refused.
"""

from __future__ import annotations

import fnmatch
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from restride.checkpoints.architectures import architecture_of
from restride.checkpoints.conventions import CONFIG_KEYS, MLX_KEY, SIDE_FILES
from restride.checkpoints.experts import Stack, stacks_for, unloadable_expert
from restride.checkpoints.model import CONFIG, TYPE_KEYS, Model, with_dtype
from restride.checkpoints.parts import INPUT_SCALES, KV_SCALES, OUTPUT_SCALES
from restride.checkpoints.peaks import peak_of
from restride.checkpoints.rewriting import Rewriting
from restride.checkpoints.stored import StoredWeight, convention_of, stored_weights
from restride.checkpoints.weights import SCRATCH
from restride.dtypes import DTYPES, DType
from restride.errors import DTypeError, FileError
from restride.files.containers import detect_format, gguf
from restride.files.describing import Description, layout_of
from restride.files.entry import TensorEntry
from restride.files.reading import map_tensor, map_tensor_or_quantized
from restride.files.writing import Batch
from restride.layout import Layout
from restride.layout.pieces import pieces
from restride.ops.contiguous import ascontiguous
from restride.ops.quantize import dequantize
from restride.ops.reorder import reorder
from restride.quantized import Quantized
from restride.support.texts import excerpt
from restride.tensor import Tensor

_TYPES = {DTYPES[name].long_name: DTYPES[name] for name in ("bf16", "f16", "f32")}
# The last names of tensors that only quantisers write.
_OF_WEIGHTS = re.compile(
    r"qweight|qzeros|scales|g_idx|absmax|quant_map|SCB|.*pre_quant_scale|.*_scale_inv"
    r"|weight_(packed|scale|zero_point|shape|g_idx|global_scale).*"
)
# Routing biases, state-space decays and frequencies stay in f32 even if the architecture is unknown or lists none.
_ALWAYS_IN_F32 = re.compile(
    r"(^|\.)(e_score_correction_bias|expert_bias|A_log|dt_bias|inv_freq|exp_probs_b|ssm_a|ssm_dt\.bias|rope_f\w+)($|\.)"
)
_GGUF_PIECE = 1 << 21  # elements that the gguf package decodes at once, with temporaries of several times that


def dequantizing(model: Model, dtype: DType | None) -> tuple[str, Rewriting]:
    """Return the name of the model's method of quantisation, and the plan that undoes it.

    With no `dtype`, quantised weights take `default_dtype(model)` and other tensors stay as they are.
    """
    if dtype is not None and dtype not in _TYPES.values():
        raise DTypeError(f"A model is dequantised to bf16, f16 or f32, and not to {dtype}.")
    planner = _Planner(model, dtype)
    return planner.plan_gguf() if _is_gguf(model) else planner.plan_by_convention(), planner.plan


def default_dtype(model: Model) -> DType:
    """Return the float type that the model's config states, or bf16."""
    return _TYPES.get(_stated_type(model) or "", DTYPES["bf16"])


def _stated_type(model: Model) -> str | None:
    config = model.settings() or {}
    holders = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    return next((str(each[key]).removeprefix("torch.") for each in holders for key in TYPE_KEYS if each.get(key)), None)


def _is_gguf(model: Model) -> bool:
    return all(detect_format(path) == ".gguf" for path in model.contents.shards)


class _Planner:
    def __init__(self, model: Model, dtype: DType | None) -> None:
        self.plan = Rewriting(model, settings=dict.fromkeys(SIDE_FILES))
        self._model = model
        self._config = model.settings() or {}
        self._architecture = None if _is_gguf(model) else architecture_of(self._config)
        self._casts_all = dtype is not None
        self._dtype = dtype or default_dtype(model)

    def plan_gguf(self) -> str:
        entries = self._model.contents.members
        for name, entry in entries.items():
            module, _, leaf = name.rpartition(".")
            weight = entries.get(f"{module}.weight")
            if entry.refusal:
                raise FileError(entry.refusal)
            if entry.parts:
                self._add_weight(entry, name, entry.shape or (), functools.partial(decode_gguf, entry))
            elif leaf == "input_scale" and weight and weight.type_name == "NVFP4":
                self.plan.dropped.append(name)
            else:
                self._pass_on(entry)
        self.plan.folder_refusal = (
            "a GGUF file has no config.json, and has its own names and order of rows. For a model, pass gguf_file= to "
            "transformers' from_pretrained"
        )
        return "gguf"

    def plan_by_convention(self) -> str:
        model = self._model
        if (found := convention_of(model)) is None:
            raise FileError(
                f"Nothing says that {model.path} is quantised: it has no {CONFIG} with a quantization_config. For one "
                "tensor and its scales, use 'restride convert --scale-tensor'."
            )
        method, convention = found
        weights = {weight.name: weight for weight in stored_weights(model)}
        used = {name for weight in weights.values() for name in weight.tensors}
        modules = {name.removesuffix(".weight") for name in weights if name.endswith(".weight")}
        is_dropped = _matcher(convention.dropped)
        plain = {}
        for name, entry in model.contents.members.items():
            if name in used:
                continue
            if name in weights:
                raise FileError(
                    f"{model.path} already has a tensor {name!r}, which its quantised parts would become too."
                )
            if is_dropped(name) and self._is_activation_scale(entry, modules):
                self.plan.dropped.append(name)
            elif _seems_quantized(entry) or self._is_unknown_companion(name, modules):
                raise _unaccounted(entry, method)
            else:
                plain[name] = entry
        if not weights:
            raise FileError(f"The config of {model.path} says {method}, but none of its tensors is stored so.")
        shapes = {name: weight.shape for name, weight in weights.items()}
        shapes |= {name: entry.shape or () for name, entry in plain.items()}
        for stack in stacks_for(self._config, self._architecture, shapes):
            self._add_stack(stack, weights, plain)
        for weight in weights.values():
            self._add_weight(self._home_of(weight), weight.name, weight.shape, weight.decode)
        for entry in plain.values():
            self._pass_on(entry)
        self.plan.folder_refusal = self._why_unloadable(method, shapes)
        if model.settings() is not None:
            self.plan.settings[CONFIG] = self._plain_config(method)
        return method

    def _is_activation_scale(self, entry: TensorEntry, modules: set[str]) -> bool:
        """Tell a quantiser's scale from a parameter of the same name, such as a model's own `output_scale`.

        A quantiser's belongs to a quantised module or to a stack of experts, or is a number or a vector for attention.
        """
        owner, _, leaf = entry.name.rpartition(".")
        if owner in modules or leaf == "_amax" or "_proj_" in leaf:
            return True
        is_small = math.prod(entry.shape or ()) == max(entry.shape or (1,))
        is_of_cache = _is_kv_scale(entry.name) or owner.endswith(("q_proj", "k_proj", "v_proj"))
        return is_small and is_of_cache

    def _is_unknown_companion(self, name: str, modules: set[str]) -> bool:
        """A plain Linear has only a weight and a bias, so any other tensor in a quantised one is its quantiser's."""
        owners = (name[: dot.start()] for dot in re.finditer(r"\.", name))
        if (owner := next((each for each in owners if each in modules), None)) is None:
            return False
        is_router = self._architecture is not None and self._architecture.role_of(owner) == "router"
        return not (is_router or name.endswith("bias") or _is_any_activation_scale(name))

    def _why_unloadable(self, method: str, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
        if expert := unloadable_expert(self._architecture, list(shapes)):
            return f"it has a Linear for each expert, such as {excerpt(expert)}, and transformers needs them stacked"
        rearranged = [name for name, shape in shapes.items() if len(shape) > 2]
        if method == "mlx" and rearranged:
            return f"MLX renames and transposes experts and convolutions, such as {excerpt(rearranged[0])}"
        return None

    def _plain_config(self, method: str) -> dict[str, Any]:
        stated = _stated_type(self._model)
        is_retyped = self._casts_all or stated not in (None, *_TYPES)
        config = _without_quantization(self._config)
        if method == "mlx":
            del config[MLX_KEY]
        return with_dtype(config, self._dtype) if is_retyped else config

    def _home_of(self, weight: StoredWeight) -> TensorEntry:
        """Return the weight's largest tensor, whose shard it will be written to."""
        return max((self._model.contents.entries[name] for name in sorted(weight.tensors)), key=lambda e: e.nbytes)

    def _add_stack(self, stack: Stack, weights: dict[str, StoredWeight], plain: dict[str, TensorEntry]) -> None:
        """Plan a stack, and remove its matrices from `weights` and `plain`."""
        fills = dict[str, Callable[[Tensor], None]]()
        homes = []
        for name in (name for names in stack.experts for name in names):
            if weight := weights.pop(name, None):
                fills[name] = weight.decode
                homes.append(self._home_of(weight))
            else:
                homes.append(plain.pop(name))
                fills[name] = functools.partial(_cast, homes[-1])

        def decode(out: Tensor) -> None:
            for name, place in stack.places(out):
                fills[name](place)

        self._add_weight(homes[0], stack.name, stack.shape, decode)

    def _add_weight(
        self, home: TensorEntry, name: str, shape: tuple[int, ...], decode: Callable[[Tensor], None]
    ) -> None:
        def run(outputs: Mapping[str, Tensor]) -> None:
            decode(out := outputs[name])
            if out.dtype == "f16" and _infinities_in(out):  # bf16 has the range of f32
                raise _overflow(name, out.dtype)

        self.plan.add(home, name, Batch({name: Layout(shape, dtype=self._dtype)}, run))
        self.plan.changed.append(name)

    def _pass_on(self, entry: TensorEntry) -> None:
        """Plan a tensor that was never quantised."""
        if (own := _type_of(entry)) is None or own.family != "float":
            self.plan.keep(entry, "not floats")
        elif own == self._dtype or not self._casts_all:
            self.plan.keep(entry, "not quantised")
        elif own == "f32" and self._needs_f32(entry.name):
            self.plan.keep(entry, "a tensor that needs f32")
        else:
            layout = Layout(layout_of(entry, Description()).shape, dtype=self._dtype)
            self.plan.add(entry, entry.name, Batch({entry.name: layout}, lambda out: _cast(entry, out[entry.name])))
            self.plan.converted.append(entry.name)

    def _needs_f32(self, name: str) -> bool:
        is_listed = self._architecture is not None and self._architecture.needs_f32(name)
        return is_listed or bool(_ALWAYS_IN_F32.search(name))


def decode_gguf(entry: TensorEntry, out: Tensor) -> None:
    """Decode a tensor of one of GGUF's block types into a row-major `out`, a piece at a time."""
    assert entry.parts
    if entry.parts.scheme and isinstance(q := map_tensor_or_quantized(entry), Quantized):
        dequantize(q, out=out)
    elif out.layout.size:
        stored = {name: map_tensor(part).tensor.data for name, part in entry.parts.stored.items()}
        rows = stored["data"].reshape(-1, stored["data"].shape[-1])
        out = out.reshape(len(rows), -1)
        scales = gguf.scales_of_rows(stored["scale"], len(rows)) if "scale" in stored else None
        for start in range(0, len(rows), step := max(1, _GGUF_PIECE // out.shape[1])):
            cut = slice(start, start + step)
            values = gguf.decode_rows(rows[cut], entry.parts.stored["data"])
            reorder(values, out=out[cut], src_scale=None if scales is None else scales[cut])


def _cast(entry: TensorEntry, out: Tensor) -> None:
    """Convert a plain tensor. An infinity that it already held, as in a mask, is no overflow."""
    reorder(source := map_tensor(entry).tensor, out=out)
    if out.dtype.bits <= source.dtype.bits and (count := _infinities_in(out)) and count > _infinities_in(source):
        raise _overflow(entry.name, out.dtype)


def _infinities_in(x: Tensor) -> int:
    if x.dtype != "f64" and math.isfinite(peak_of(x)):
        return 0
    return sum(int(np.isinf(ascontiguous(x[piece], "f64")).sum()) for piece in pieces([x.layout], SCRATCH, None))


def _overflow(name: str, dtype: DType) -> DTypeError:
    fix = {"f16": "Use --dtype bf16 or f32.", "bf16": "Use --dtype f32."}.get(dtype.name, "Leave --dtype out.")
    return DTypeError(f"{excerpt(name)} overflows {dtype}. {fix}")


def _matcher(globs: tuple[str, ...]) -> Callable[[str], bool]:
    pattern = re.compile("|".join(map(fnmatch.translate, globs)))
    return lambda name: bool(globs and pattern.match(name))


_is_kv_scale = _matcher(KV_SCALES)
_is_any_activation_scale = _matcher((*INPUT_SCALES, *OUTPUT_SCALES, *KV_SCALES))


def _type_of(entry: TensorEntry) -> DType | None:
    return entry.layout_metadata.layout.dtype if entry.layout_metadata else entry.dtype


def _seems_quantized(entry: TensorEntry) -> bool:
    leaf = entry.name.rpartition(".")[2]
    if (own := _type_of(entry)) is None or entry.parts or _OF_WEIGHTS.fullmatch(leaf):
        return True
    if own.is_integer:
        is_matrix_of_bytes = own.bits <= 8 and len(entry.shape or ()) > 1 and leaf != "bias"
        return is_matrix_of_bytes or (own.bits <= 32 and leaf == "weight")
    return own.family == "float" and own.bits <= 8


def _unaccounted(entry: TensorEntry, method: str) -> FileError:
    return FileError(
        f"{entry}, which is {entry.type_name}{list(entry.shape or ())}, seems to be part of a quantised weight, but "
        f"{method} does not account for it, so it cannot be passed through. Either the model is not whole, or it uses "
        "a feature that is not decoded, such as scaled activations."
    )


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the quantisation from a config, and from the configs of its parts."""
    return {
        key: _without_quantization(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in CONFIG_KEYS
    }
