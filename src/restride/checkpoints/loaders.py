"""What a loader needs in order to take a quantised model rightly, and where transformers is known not to.

A loader takes each Linear for quantised unless the config's `ignore` names it. One that is missed loads with no scale
and with no error, so the list must hold even after the loader has renamed the modules.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from restride.checkpoints.modules import HEAD, TIED_HEADS, is_expert
from restride.checkpoints.presets import PRESETS, Preset
from restride.errors import warn
from restride.texts import excerpt

_WRAPPERS = ("model", "vision_model", "text_model")  # parts of a name that a loader may drop or move


def ignore_list(skipped: Collection[str], quantized: Collection[str]) -> list[str]:
    r"""Each skipped module by its name, and by the shortest end of that name which no quantised module shares.

    >>> ignore_list(["lm_head", "eye.model.0.fc"], ["mouth.0.fc"])
    ['eye.model.0.fc', 'lm_head', 're:(.*\\.)?eye\\.(model\\.)?0\\.fc$', 're:(.*\\.)?lm_head$']
    """
    taken, patterns = {_bare(end) for module in quantized for end in _ends(module)}, set[str]()
    for module in skipped:
        if end := next((end for end in _ends(module) if _bare(end) not in taken), None):
            steps = [f"({part}\\.)?" if part in _WRAPPERS else re.escape(part) + r"\." for part in end[:-1]]
            patterns.add("".join(steps) + re.escape(end[-1]))
        else:
            warn(
                f"{excerpt(module)} is left alone, but the name of a quantised module ends the same way, so a loader "
                "that renames modules may confuse them. See that it reports no missing keys, or leave both."
            )
    if not any(module.endswith(HEAD) for module in skipped):
        heads = [re.escape(head) for head in TIED_HEADS if tuple(head.split(".")) not in taken]
        patterns.add(f"({'|'.join(heads)})")
    return sorted({HEAD, *skipped}) + [rf"re:(.*\.)?{pattern}$" for pattern in sorted(patterns)]


def _ends(module: str) -> Iterator[tuple[str, ...]]:
    """Shortest first."""
    parts = tuple(module.split("."))
    return (parts[-count:] for count in range(1, len(parts) + 1))


def _bare(end: tuple[str, ...]) -> tuple[str, ...]:
    return (*[part for part in end[:-1] if part not in _WRAPPERS], end[-1])


def warn_of_transformers(preset: Preset, skipped: Collection[str], quantized: Collection[str], is_bf16: bool) -> None:
    """The checkpoint is sound in each of these cases, but transformers 5.27 misreads it, at times in silence."""
    faults = []
    if any(map(is_expert, quantized)) and not preset.experts_load:
        sound = ", ".join(name for name, each in PRESETS.items() if each.experts_load)
        faults += [f"does not load a mixture's experts rightly in {preset.name}. It does in {sound}"]
    if any(map(is_expert, skipped)):
        faults += ["does not load a mixture rightly if experts are left alone. For it, do not --ignore any"]
    if "scale={T}" not in preset.scheme and not is_bf16:
        faults += [f"runs {preset.name} in bf16 alone. Load the model with dtype=torch.bfloat16"]
    for fault in faults:
        warn(f"transformers {fault}.")
