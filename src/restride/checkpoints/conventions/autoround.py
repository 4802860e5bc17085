"""Intel's AutoRound, which packs integers as GPTQ or AWQ does. `extra_config` has the settings of single modules."""

from __future__ import annotations

import re

from restride.checkpoints.conventions import awq, gptq
from restride.checkpoints.parts import Convention, Parts, Settings, compiled
from restride.checkpoints.weights import Weight

_NAME = re.compile(r"[\w.]+")
_AS_AWQ = ("auto_round:auto_awq", "auto_round:awq", "awq")
_AS_GPTQ: dict[str, gptq.ZeroPoints] = {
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


def convention(config: Settings) -> Convention:
    config.allow_only(*gptq.COMMON_KEYS, "packing_format", "extra_config")
    is_old = not config.get("packing_format") and config.get("backend") not in (None, "auto")
    packing = config.choice("backend" if is_old else "packing_format", (*_AS_GPTQ, *_AS_AWQ), "auto_round:gptq")
    extra = config.inner("extra_config") if config.get("extra_config") else Settings({})
    patterns = {key: compiled("extra_config", key) for key in extra if not _NAME.fullmatch(key)}

    def describe(parts: Parts) -> Weight:
        """A key of `extra_config` is a module's name or a regular expression, of which the last to match counts."""
        matches = (key for key in reversed(patterns) if patterns[key].search(parts.module))
        key = parts.module if extra.get(parts.module) else next(matches, None)
        own = config if key is None else config.updated(extra.inner(key))
        own.allow_only(*gptq.COMMON_KEYS, "packing_format", "extra_config")
        own.choice("data_type", ("int", "int_sym", "int_asym"), "int")
        return awq.describe(parts, own) if packing in _AS_AWQ else gptq.describe(parts, own, _AS_GPTQ[packing])

    return Convention({".qweight": ".weight"}, describe)
