"""Processors other than the one that runs the tests."""

import dataclasses

import pytest

from restride.cpu.target import Target, host

BASELINE = dataclasses.replace(host(), cpu="x86-64" if host().is_x86 else "generic", features="")
GPU = "cuda"
EVALUATOR = "evaluator"  # the reference's evaluator of passes, in place of a back end


class Wide(Target):
    """512-bit schedules, which LLVM legalises for whatever the features allow."""

    vector_bytes = 64


class Permuting(Wide):
    """The same, with the tables, realigning and narrowing that take AVX-512's own instructions. See `avx512.py`."""

    permutes_bytes = True
    packs_512_bits = True
    converts_bf16 = True


AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "+ssse3,+sse4.1,+avx2,+fma,+f16c")
WIDE, PERMUTING = (kind(AVX2.triple, "x86-64", AVX2.features) for kind in (Wide, Permuting))
AVX512 = Target(AVX2.triple, "skylake-avx512", f"{AVX2.features},+avx512f,+avx512bw,+avx512vl,+avx512dq")
VBMI = Target(AVX2.triple, "icelake-server", f"{AVX512.features},+avx512vbmi")
ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
MACOS = Target("arm64-apple-darwin", "apple-m1", "+neon")
WINDOWS = dataclasses.replace(AVX2, triple="x86_64-pc-windows-msvc-elf")  # as llvmlite has it there


def name_of(target):
    return f"{type(target).__name__} {target.name}" if target else "this CPU"


def on_every_cpu(test):
    """With the fixture `cpu`: this one, and among the slow tests each form that the kernels have."""
    others = [pytest.param(each, marks=pytest.mark.slow) for each in (BASELINE, AVX2, WIDE, PERMUTING, ARM)]
    return pytest.mark.parametrize("cpu", [None, *others], indirect=True, ids=name_of)(test)
