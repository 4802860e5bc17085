"""`restride quantize` and `restride dequantize`, which differ only in what they plan."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from restride.checkpoints.dequantizing import dequantizing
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
    _carry_out(plan, output, {"scheme": preset.name}, f"quantised to {preset.name}", force, dry_run, as_json)


def dequantize(
    model: Annotated[Path, typer.Argument(help="A quantised model's folder, or a .gguf.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to make, or one .safetensors.")],
    dtype: Annotated[str, typer.Option(metavar="TYPE", help="bf16, f16 or f32, for every float tensor.")] = "bf16",
    force: Force = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Turn a compressed-tensors, block FP8, MXFP4, ModelOpt NVFP4, GPTQ, AWQ or GGUF checkpoint into plain floats.

    Example: restride dequantize gpt-oss-20b -o gpt-oss-bf16
    """
    method, plan = dequantizing(Model.at(model), wanted := as_dtype(dtype))
    facts = {"method": method, "dtype": wanted.name}
    _carry_out(plan, output, facts, f"dequantised from {method} to {wanted}", force, dry_run, as_json)


def _carry_out(
    plan: Rewriting, out: Path, facts: dict[str, Any], deed: str, force: bool, dry_run: bool, as_json: bool
) -> None:
    copied, not_copied = ([each.as_posix() for each in files] for files in plan.check(out, overwrite=force))
    if not dry_run:
        with progress_bar("Writing") as progress:
            plan.write(out, overwrite=force, progress=progress)
    before = sum(entry.stored_bytes for entry in plan.model.contents.entries.values())
    snr = dict(sorted(plan.snr.items(), key=lambda item: item[1]))
    if as_json:
        sizes = {"bytes_before": before, "bytes_after": plan.nbytes}
        tensors = {"changed": plan.changed, "left_alone": plan.left, "dropped": plan.dropped, "snr": snr}
        files = {"copied": copied, "not_copied": not_copied}
        return print_json({"output": str(out), "dry_run": dry_run, **facts, **sizes, **tensors, **files})
    change, count = f"{decimal(before)} to {decimal(plan.nbytes)}", len(plan.changed)
    print(f"{escaped(out)}: {count} weight{'s' * (count != 1)} {'would be ' * dry_run}{deed}, {change}")
    by_reason = collections.defaultdict[str, list[str]](list)
    for name, reason in plan.left.items():
        by_reason[reason].append(name)
    lines = {f"Left alone, as {reason}": names for reason, names in by_reason.items()}
    lines |= {"Dropped, as scales of activations": plan.dropped, "Files copied": copied, "Files not copied": not_copied}
    for title, names in lines.items():
        if names:
            print(f"{title}: {_some(names)}")
    if snr:
        print("The worst signal-to-noise ratios:")
        for name, decibels in list(snr.items())[:_MOST_SHOWN]:
            print(f"  {decibels:5.1f} dB  {escaped(name)}")
    return None


def _some(names: Sequence[str]) -> str:
    shown = names if len(names) <= _MOST_SHOWN else names[:2]
    return escaped(", ".join(shown)) + f" and {len(names) - len(shown)} more" * (len(shown) < len(names))
