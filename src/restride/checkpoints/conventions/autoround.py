"""Intel's AutoRound, which packs integers as GPTQ or AWQ does. `extra_config` has the settings of single modules."""

from __future__ import annotations

import re

from restride.checkpoints.conventions import awq, gptq
from restride.checkpoints.conventions.base import Convention, WeightTensors
from restride.checkpoints.conventions.config import QuantConfig, compile_regex
from restride.checkpoints.weights import Decodable

_MODULE_NAME = re.compile(r"[\w.]+")
_AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq", "awq")
_GPTQ_PACKINGS: dict[str, gptq.ZeroPointOffset] = {
    "auto_round": "exact",
    "auto_round:gptqmodel": "exact",
    "auto_round:exllamav2": "exact",
    "auto_round:triton": "exact",
    "auto_round:auto_gptq": "fields",
    "auto_round:gptq": "fields",
    "auto_round:gptq:exllamav2": "fields",
    "auto_round:gptq:marlin": "fields",
    "gptq:exllamav2": "fields",
}


def convention(config: QuantConfig) -> Convention:
    config.allow_only(*gptq.COMMON_KEYS, "packing_format", "extra_config")
    # Older configs name the packing under "backend".
    is_packing_in_backend = not config.get("packing_format") and config.get("backend") not in (None, "auto")
    packing = config.choice(
        "backend" if is_packing_in_backend else "packing_format",
        (*_GPTQ_PACKINGS, *_AWQ_PACKINGS),
        default="auto_round:gptq",
    )
    extra = config.optional_section("extra_config")
    patterns = {key: compile_regex("extra_config", key) for key in extra if not _MODULE_NAME.fullmatch(key)}

    def describe(tensors: WeightTensors) -> Decodable:
        # A key of `extra_config` is a module's name or a regular expression. The last expression that matches wins.
        matches = (key for key in reversed(patterns) if patterns[key].search(tensors.module))
        key = tensors.module if extra.get(tensors.module) else next(matches, None)
        module_config = config if key is None else config.updated(extra.section(key))
        module_config.allow_only(*gptq.COMMON_KEYS, "packing_format", "extra_config")
        module_config.choice("data_type", ("int", "int_sym", "int_asym"), default="int")
        return (
            awq.describe(tensors, module_config)
            if packing in _AWQ_PACKINGS
            else gptq.describe(tensors, module_config, _GPTQ_PACKINGS[packing])
        )

    return Convention({".qweight": ".weight"}, describe)
