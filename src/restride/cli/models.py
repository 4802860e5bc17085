"""`restride quantize` and `restride dequantize`, which differ only in what they plan."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from restride.checkpoints.dequantizing import default_dtype, dequantizing
from restride.checkpoints.model import Model
from restride.checkpoints.presets import PRESETS, preset_named
from restride.checkpoints.quantizing import quantizing
from restride.checkpoints.rewriting import Rewriting
from restride.cli.options import AsJson, Force
from restride.cli.output import print_json, progress_bar
from restride.dtypes import as_dtype
from restride.errors import LayoutError
from restride.texts import escaped

_MOST_SHOWN = 5
_LISTS = {
    "converted": "Not quantised, but converted to that type",
    "dropped": "Dropped, as scales of activations",
    "copied": "Files copied",
    "not_copied": "Files not copied",
}

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Check everything and show what would be done, but write nothing.")
]


def quantize(
    model: Annotated[Path, typer.Argument(help="A model's folder, with its config.json.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to make.")],
    scheme: Annotated[str, typer.Option(metavar="PRESET", help=f"One of {', '.join(PRESETS)}.")],
    ignore: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Leave these modules as they are.")] = None,
    force: Force = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Round a model's Linear weights to nearest, in the compressed-tensors format that vLLM and transformers load.

    Example: restride quantize Llama-3.2-1B -o Llama-FP8 --scheme FP8_DYNAMIC --ignore '*.down_proj'
    """
    preset = preset_named(scheme)
    if output.suffix.lower() == ".safetensors":
        raise LayoutError(f"{output} would have no config, which says how to read it. Give the name of a folder.")
    plan = quantizing(Model.at(model), preset, ignore or [])
    facts = _carry_out(plan, output, force=force, dry_run=dry_run) | {"scheme": preset.name}
    return print_json(facts) if as_json else _summarise(facts, f"quantised to {preset.name}")


def dequantize(
    model: Annotated[Path, typer.Argument(help="A quantised model's folder, or a .gguf.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to make, or one .safetensors.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="Cast all float tensors to bf16, f16 or f32. By default, quantised weights take the config's type "
            "and other tensors stay as they are.",
        ),
    ] = None,
    force: Force = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Turn a quantised checkpoint into plain floats.

    It reads compressed-tensors, FP8, MXFP4, ModelOpt, Quark, GPTQ, AWQ, AutoRound, bitsandbytes, MLX and GGUF.

    Example: restride dequantize gpt-oss-20b -o gpt-oss-bf16
    """
    given = None if dtype is None else as_dtype(dtype)
    method, plan = dequantizing(Model.at(model), given)
    wanted = given or default_dtype(plan.model)
    facts = _carry_out(plan, output, force=force, dry_run=dry_run) | {"method": method, "dtype": wanted.name}
    return print_json(facts) if as_json else _summarise(facts, f"dequantised from {method} to {wanted}")


def _carry_out(plan: Rewriting, out: Path, *, force: bool, dry_run: bool) -> dict[str, Any]:
    """Gives the facts of what was done, or would be."""
    plan.check(out, overwrite=force)
    copied, not_copied = ([each.as_posix() for each in files] for files in plan.other_files(out))
    if not dry_run:
        with progress_bar("Writing") as progress:
            plan.write(out, overwrite=force, progress=progress)
    return {
        "output": str(out),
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


def _summarise(facts: dict[str, Any], deed: str) -> None:
    count, change = len(facts["changed"]), f"{decimal(facts['bytes_before'])} to {decimal(facts['bytes_after'])}"
    tense = "would be " if facts["dry_run"] else ""
    print(f"{escaped(facts['output'])}: {count} weight{'s' * (count != 1)} {tense}{deed}, {change}")
    lines = collections.defaultdict[str, list[str]](list)
    for name, reason in facts["left_alone"].items():
        lines[f"Left alone, as {reason}"].append(name)
    for title, names in (lines | {title: facts[field] for field, title in _LISTS.items()}).items():
        if names:
            print(f"{title}: {_some(names)}")
    if facts["snr"]:
        print("The worst signal-to-noise ratios:")
        for name, decibels in list(facts["snr"].items())[:_MOST_SHOWN]:
            print(f"  {decibels:5.1f} dB  {escaped(name)}")


def _some(names: Sequence[str]) -> str:
    shown = names if len(names) <= _MOST_SHOWN else names[:2]
    return escaped(", ".join(shown)) + f" and {len(names) - len(shown)} more" * (len(shown) < len(names))
