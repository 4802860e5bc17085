"""Experts that a quantiser gave a Linear each, in models where transformers loads only a stack of them all.

Llama 4's `experts.gate_up_proj` is [experts, in, 2 * out], with the gate's columns first, and its `experts.down_proj`
is [experts, in, out]. Most other mixtures need nothing done, because transformers stacks their experts as it loads.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from restride.checkpoints.architectures import Architecture
from restride.errors import FileError
from restride.support.texts import excerpt
from restride.tensor import Tensor

_SINGLE = re.compile(r"(?P<home>.*\.experts)\.(?P<index>[0-9]{1,6})\.\w+\.weight")


class Stack(NamedTuple):
    name: str
    shape: tuple[int, int, int]
    experts: list[list[str]]  # the names of each expert's matrices, which lie side by side

    def places(self, out: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield the name of each matrix, and the view of `out` that it fills."""
        for index, names in enumerate(self.experts):
            width = self.shape[2] // len(names)
            for k, name in enumerate(names):
                yield name, out[index, :, k * width : (k + 1) * width].transpose()


def stacks_for(
    config: Mapping[str, Any], architecture: Architecture | None, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[Stack]:
    """Yield the stacks to make from the tensors that have these shapes."""
    if architecture is None or not architecture.unstacked:
        return
    parts_of = {pattern.rpartition(".")[2]: parts for pattern, parts in architecture.unstacked.items()}
    text = config.get("text_config")
    stated = (text if isinstance(text, dict) else config).get("num_local_experts")
    counts = collections.defaultdict[str, int](lambda: stated if isinstance(stated, int) else 0)
    for match in filter(None, map(_SINGLE.fullmatch, shapes)):
        counts[match["home"]] = max(counts[match["home"]], int(match["index"]) + 1)
    for home, count in counts.items():
        for stack, kinds in parts_of.items():
            experts = [[f"{home}.{index}.{kind}.weight" for kind in kinds] for index in range(min(count, len(shapes)))]
            shape = shapes.get(experts[0][0], ())
            for name in (name for names in experts for name in names):
                if len(shape) != 2 or shapes.get(name) != shape:
                    raise FileError(
                        f"{excerpt(name)} is missing or unlike the other experts' matrices, so the experts cannot be "
                        "stacked as Llama 4 has them. Fetch the model again."
                    )
            yield Stack(f"{home}.{stack}", (len(experts), shape[1], len(kinds) * shape[0]), experts)


def unloadable_expert(architecture: Architecture | None, names: list[str]) -> str | None:
    """Return the name of a single expert's tensor, if transformers reads this model's experts only as stacks."""
    roles = set(architecture.roles.values()) if architecture else set()
    if "stacked" not in roles or "expert" in roles:
        return None
    return next((name for name in names if re.search(r"\.experts\.[0-9]+\.", name)), None)
