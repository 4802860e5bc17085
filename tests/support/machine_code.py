"""Reading what NVIDIA's assembler makes of a kernel, with no GPU."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.nvidia.compiler import get_ptxas


def instructions(ptx):
    """Their names, as the code stands: a branch that is never taken counts too."""
    tools, target = Path(triton.__file__).parent / "backends/nvidia/bin", re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        subprocess.run([get_ptxas(90).path, f"-arch={target}", "k.ptx", "-o", "k.cubin"], cwd=folder, check=True)
        text = subprocess.check_output([tools / "cuobjdump", "-sass", "k.cubin"], cwd=folder, text=True)
    return [name for name in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", text) if name != "NOP"]


def widths(names):
    """The bytes of each access to global memory."""
    accesses = [re.search(r"\.[US]?(8|16|64|128)\b", name) for name in names if re.match(r"(LDG|STG)(STS)?\.", name)]
    return [int(found[1]) // 8 if found else 4 for found in accesses]


def is_miscompiled(ptx, names):
    """ptxas 12.8 may convert a float to an integer where the PTX takes the low byte of its bits."""
    return any(name.startswith("F2IP") for name in names) and not re.search(r"cvt\.\S*\.[su]\d+\.b?f\d+", ptx)
