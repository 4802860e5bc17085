"""The public functions on whole models, and the summary that they return."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from restride.checkpoints.dequantizing import default_dtype, dequantizing
from restride.checkpoints.hub import located
from restride.checkpoints.model import Model
from restride.checkpoints.quantizing import quantizing
from restride.checkpoints.rewriting import Rewriting
from restride.checkpoints.selection import Recipe
from restride.dtypes import as_dtype
from restride.errors import LayoutError
from restride.files.writing import Progress

Summary = dict[str, Any]


def quantize_model(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    scheme: str | Iterable[str],
    *,
    group_size: int | None = None,
    ignore: str | Iterable[str] = (),
    targets: str | Iterable[str] = (),
    loader: str | None = None,
    overwrite: bool = False,
) -> Summary:
    """Quantise a model's Linear weights into a new folder, in the compressed-tensors format. Return the summary.

    `source` is a model's folder or a Hugging Face id. `scheme` is a preset such as "W4A16", or a list of one preset
    and any number of "GLOB=PRESET". `ignore` and `targets` are globs for modules to leave and to quantise. A model
    that would not load in both vLLM and transformers is refused, unless `loader` names just one of them.

    The summary has the fields that `restride quantize --json` prints.
    """
    recipe = Recipe.parse(scheme, group_size, ignore, targets, loader)
    plan, found = planned_quantization(source, Path(output), recipe)
    return carry_out(plan, Path(output), overwrite=overwrite) | found


def dequantize_model(
    source: str | os.PathLike[str], output: str | os.PathLike[str], *, dtype: object = None, overwrite: bool = False
) -> Summary:
    """Decode a quantised model into plain floats, in a new folder or in one `.safetensors`. Return the summary.

    `source` is a model's folder, a `.gguf` or a Hugging Face id. By default the weights take the type in the model's
    config, and other tensors stay as they are. `dtype` casts every float tensor that the model does not need in f32.

    The summary has the fields that `restride dequantize --json` prints.
    """
    plan, found = planned_dequantization(source, dtype)
    return carry_out(plan, Path(output), overwrite=overwrite) | found


def check_is_folder_name(output: Path) -> None:
    if output.suffix.lower() == ".safetensors":
        raise LayoutError(f"{output} would have no config, which says how to read it. Give the name of a folder.")


def planned_quantization(source: str | os.PathLike[str], output: Path, recipe: Recipe) -> tuple[Rewriting, Summary]:
    check_is_folder_name(output)
    return quantizing(Model.at(located(source)), recipe), {"scheme": str(recipe)}


def planned_dequantization(source: str | os.PathLike[str], dtype: object) -> tuple[Rewriting, Summary]:
    given = None if dtype is None else as_dtype(dtype)
    method, plan = dequantizing(Model.at(located(source)), given)
    return plan, {"method": method, "dtype": (given or default_dtype(plan.model)).name}


def carry_out(
    plan: Rewriting, output: Path, *, overwrite: bool, dry_run: bool = False, progress: Progress = lambda *_: None
) -> Summary:
    plan.check(output, overwrite=overwrite)
    copied, not_copied = ([each.as_posix() for each in files] for files in plan.other_files(output))
    if not dry_run:
        plan.write(output, overwrite=overwrite, progress=progress)
    return {
        "output": str(output),
        "dry_run": dry_run,
        "bytes_before": sum(entry.stored_bytes for entry in plan.model.contents.entries.values()),
        "bytes_after": plan.nbytes,
        "changed": plan.changed,
        "converted": plan.converted,
        "left_alone": plan.left,
        "dropped": plan.dropped,
        "snr": dict(sorted(plan.snr.items(), key=lambda item: item[1])),
        "copied": copied,
        "not_copied": not_copied,
    }
