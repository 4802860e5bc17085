"""What a repeated call on a GPU costs the host, with the launch itself stubbed out. It needs Triton, and no GPU.

The tensors are the CPU's, passing for a GPU's. So a result that is allocated comes from the CPU's allocator.
"""

import os
import timeit

os.environ["TRITON_INTERPRET"] = "1"

import torch

import restride as rs
from restride.arrays import torch_tensors
from restride.gpu.compiler import Interpreter

if __name__ == "__main__":
    torch_tensors.TORCH = torch_tensors.torch_library("cpu:0")
    Interpreter.launcher = lambda *_: lambda *arguments, stream: None
    x, y = torch.ones(256, 256), torch.ones(256, 256)
    t, blocked, q = x.T, rs.reorder(x, "aB16b"), rs.quantize(x, "mxfp8")
    for name, run in {
        "reorder(x.T, out=y)": lambda: rs.reorder(t, out=y),
        "reorder(x, out=blocked)": lambda: rs.reorder(x, out=blocked),
        "ascontiguous(x.T)": lambda: rs.ascontiguous(t),
        "softmax(x, out=y)": lambda: rs.softmax(x, out=y),
        "softmax(x)": lambda: rs.softmax(x),
        "quantize(x, 'mxfp8', out=q)": lambda: rs.quantize(x, "mxfp8", out=q),
        "dequantize(q, out=y)": lambda: rs.dequantize(q, out=y),
        "for scale, torch's own x.neg()": torch.ones(16).neg,
    }.items():
        print(f"{name:32} {min(timeit.repeat(run, number=1000, repeat=25)) * 1e3:5.1f} us")
