"""GPTQ, as AutoGPTQ, GPTQModel, Optimum and AutoRound write it.

With 4 bits, the word 0x...A3 of `qweight` holds 3 and 10 for an output's first two inputs. The first format stores one
less than each zero point. So if the output's field of `qzeros` is 7, those weights are -5 and 2 times the scale.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from restride.arrays import Array
from restride.checkpoints.parts import Convention, Parts, Settings, compiled, not_understood
from restride.checkpoints.weights import Weight, packed_along, packed_down
from restride.errors import LayoutError
from restride.ops.contiguous import ascontiguous
from restride.tensor import Tensor

# The keys that this family of quantisers writes whatever the format. `describe` reads the first line.
COMMON_KEYS = (
    *("bits", "group_size", "sym", "desc_act", "meta"),
    # These choose the modules, which the tensors show as well.
    *("lm_head", "block_name_to_quantize", "modules_in_block_to_quantize", "module_name_preceding_first_block"),
    *("modules_to_not_convert", "quant_block_list", "to_quant_block_names"),
    # These record the calibration.
    *("method", "dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs", "mse"),
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "hyb_act"),
    *("model_name_or_path", "model_file_base_name", "pack_dtype", "pack_impl"),
    # These record AutoRound's tuning.
    *("autoround_version", "provider", "amp", "iters", "lr", "minmax_lr", "nsamples", "n_samples", "seqlen"),
    *("train_bs", "gradient_accumulate_steps", "low_gpu_mem_usage", "scale_dtype", "data_type", "use_quant_input"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input"),
    # These choose a kernel, or quantise activations as the model runs.
    *("backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
    *("activation", "act_bits", "act_group_size", "act_sym", "act_dynamic", "act_data_type"),
)

# How `qzeros` differs from the zero points: not at all, by 1 in each field, or by 0x11111111 in each word of 4-bit
# fields. In the last case, a zero point of 0 borrows from the next field.
ZeroPoints = Literal["exact", "fields", "words"]


def convention(config: Settings) -> Convention:
    _check(config)
    formats = {config.choice(key, ("gptq", "gptq_v2")) for key in ("checkpoint_format", "format") if config.get(key)}
    if len(formats) > 1:
        raise not_understood("format", sorted(formats))
    is_by_gptqmodel = bool(config.get("meta")) and "gptqmodel:" in str(config.inner("meta").get("quantizer")).lower()
    stored: ZeroPoints = "exact" if "gptq_v2" in formats else "words" if is_by_gptqmodel else "fields"
    settings_of = dynamic_settings(config, _check)
    return Convention({".qweight": ".weight"}, lambda parts: describe(parts, settings_of(parts.module), stored))


def _check(config: Settings) -> None:
    config.refuse("is_marlin_format", "rotation")
    config.allow_only(*COMMON_KEYS, "checkpoint_format", "format", "dynamic", "is_marlin_format", "rotation")


def dynamic_settings(config: Settings, check: Callable[[Settings], None]) -> Callable[[str], Settings]:
    """Return a function that gives a module's settings, with the first `dynamic` rule that matches it applied.

    A rule's key is a regular expression, with "+:" or nothing before it. One with "-:" only leaves modules out.
    """
    dynamic = config.inner("dynamic") if config.get("dynamic") else Settings({})
    rules = [
        (compiled("dynamic", key.removeprefix("+:")), config.updated(dynamic.inner(key)))
        for key in dynamic
        if not key.startswith("-:")
    ]
    for _, settings in rules:
        check(settings)
    return lambda module: next((settings for pattern, settings in rules if pattern.match(module)), config)


def describe(parts: Parts, config: Settings, stored: ZeroPoints) -> Weight:
    bits = config.choice("bits", (4, 8))
    values = packed_down(parts.tensor(".qweight", "s32", rank=2), bits).transpose()
    points = _zero_points(parts.tensor(".qzeros", "s32", rank=2), bits, values.shape[0], stored)
    if config.get("sym") is True:
        points = _symmetric(points, bits)
    has_groups = ".g_idx" in parts or config.get("desc_act")
    group_of = parts.tensor(".g_idx", "s32", "s64").unpack() if has_groups else None
    scale = parts.tensor(".scales", rank=2).transpose()
    return Weight(values, scale, (1, config.size("group_size")), points, group_of=group_of)


def _zero_points(words: Tensor, bits: int, count: int, stored: ZeroPoints) -> Array:
    mask = (1 << bits) - 1
    if stored == "words":
        words = Tensor(words.view("u32").unpack() + np.uint32(0xFFFFFFFF // mask))
    points: Array = ascontiguous(packed_along(words, bits, count).transpose(), "s16")
    return (points + 1) & mask if stored == "fields" else points


def _symmetric(points: Array, bits: int) -> Array:
    """Return the middle of the range. Some checkpoints name the wrong format, so all their points are one off it."""
    middle = 1 << (bits - 1)
    if not any((points == middle + error).all() for error in (0, 1, -1)):
        raise LayoutError(
            f'Its config says "sym": true, but its zero points are not all {middle}, and loaders disagree on which '
            'counts. If the stored zero points are right, set "sym" to false.'
        )
    return np.full_like(points, middle)
