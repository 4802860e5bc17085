"""The `restride repack` command, which rewrites a GPTQ or AWQ model as compressed-tensors."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from restride.checkpoints.hub import resolve_model_path
from restride.checkpoints.model import Model
from restride.checkpoints.operations import check_is_folder_name
from restride.checkpoints.repacking import plan_repacking
from restride.checkpoints.selection import parse_loader
from restride.cli.models import DryRun, LoaderName, execute_with_progress, print_summary
from restride.cli.options import AsJson, Force
from restride.cli.output import print_json


def repack(
    model: Annotated[str, typer.Argument(help="The folder of a GPTQ, AWQ or AutoRound model, or a Hugging Face id.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to make.")],
    loader: LoaderName = None,
    force: Force = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Rewrite a GPTQ or AWQ model as compressed-tensors, with the same codes, scales and zero points.

    Example: restride repack Qwen2.5-7B-Instruct-AWQ -o Qwen2.5-W4A16
    """
    parsed_loader = parse_loader(loader)
    check_is_folder_name(output)
    method, plan = plan_repacking(Model.open(resolve_model_path(model)), parsed_loader)
    summary = execute_with_progress(plan, output, force=force, dry_run=dry_run) | {"method": method}
    if as_json:
        print_json(summary)
    else:
        print_summary(summary, f"repacked from {method} to compressed-tensors")
