"""Calls on new sizes, which the entry point makes from templates, against the Python path and the reference."""

import gc
import random
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import restride as rs
from restride.gpu import compiler
from restride.gpu.queue import KernelQueue
from restride.runtime import environment, families, operation
from restride.runtime.cache import forget_plans, plans
from restride.runtime.operation import Operation

pytestmark = pytest.mark.skipif(not compiler.is_interpreted(), reason="The launches are recorded in the interpreter.")


def per_token(x):
    return rs.quantize(x, "fp8", group_shape=(1, -1))


def put_rows(new, count):
    cache = new(count + 5, 3, 16)
    return rs.put(cache, torch.arange(count).flip(0) + 2, new(count, 3, 16))


# Each takes a function that makes an array of some shape, and a size.
CALLS = {
    "convert": lambda new, n: rs.reorder(new(n, 48), dtype="bf16", src_scale=1 + 1 / (n + 1)),
    "blocked": lambda new, n: rs.reorder(new(n, 19, 2, 3), "nChw16c", fill=3),
    "channels": lambda new, n: rs.reorder(new(2, n, 6), "aBc8b"),
    "gaps": lambda new, n: rs.reorder(new(n, 8), "strides(16,1)"),
    "row scales": lambda new, n: rs.reorder(new(n, 64), dtype="s8", dst_scale=new(n, 1), src_scale=new(1)[0]),
    "transpose": lambda new, n: rs.ascontiguous(new(n, 64).T),
    "softmax rows": lambda new, n: rs.softmax(new(n, 40)),
    "softmax row length": lambda new, n: rs.softmax(new(3, n)),
    "softmax causal": lambda new, n: rs.softmax(new(4, n), causal="bottom_right", scale=0.5),
    "softmax split": lambda new, n: rs.softmax(new(2, 33_000 + 8 * n)),
    "fp8 per token": lambda new, n: per_token(new(n, 96)),
    "fp8 row length": lambda new, n: per_token(new(3, n)),
    "mxfp4": lambda new, n: rs.quantize(new(n, 64), "mxfp4"),
    "nvfp4": lambda new, n: rs.dequantize(rs.quantize(new(n, 32), "nvfp4")),
    "gguf": lambda new, n: rs.dequantize(rs.quantize(new(n, 64), "gguf:Q4_0")),
    "dequantize": lambda new, n: rs.dequantize(per_token(new(n, 96))),
    "take": lambda new, n: rs.take(new(50, 3, 16), torch.arange(n) * 7 % 50),
    "put": put_rows,
    "concatenate": lambda new, n: rs.concatenate([new(n, 16), new(n // 2 + 2, 16), new(3, 16)]),
    "some empty": lambda new, n: rs.concatenate([new(n % 2 * 5, 16), new(n, 16), new(n % 3 * 4, 16)]),
    "rearrange": lambda new, n: rs.rearrange(new(2, n, 64), "b s (h d) -> b h s d", h=4),
}


class Recorder:
    """Records each launch's kernel, grid and arguments other than addresses. With `runs`, it also launches it."""

    def __init__(self, monkeypatch):
        self.launches = []
        self.kernels = set()
        self.runs = False
        real_launcher = compiler.Interpreter.launcher

        def launcher(device, kernel):
            self.kernels.add(kernel)
            address_count = kernel.text.partition("\n")[0].count("address")

            def launch(programs, stream, *arguments):
                self.launches.append((kernel, programs, arguments[address_count:]))
                if self.runs:
                    real_launcher(device, kernel)(programs, stream, *arguments)

            return launch

        monkeypatch.setattr(compiler.Interpreter, "launcher", launcher)

    def of(self, call, *arguments):
        self.launches = []
        return call(*arguments), self.launches


@pytest.fixture
def recorder(on_gpu, monkeypatch):
    environment._history.fill(0)  # A size that an earlier test used would count as repeated, and not be traced.
    return Recorder(monkeypatch)


def in_python(call, *arguments):
    """Make a call without the entry point."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Operation, "call", property(lambda self: self._in_python))
        return call(*arguments)


def random_values(*shape):
    return torch.from_numpy(np.random.default_rng(shape).uniform(-9, 9, shape).astype(np.float32))


def uninitialised(*shape):
    return torch.empty(shape)


def bytes_of(result):
    if isinstance(result, rs.Quantized):
        return bytes_of(result.values), bytes_of(result.scale)
    if isinstance(result, rs.Tensor):
        return str(result.layout), bytes_of(result.data)
    return result.shape, result.dtype, result.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", CALLS)
def test_a_template_makes_the_launches_that_python_would(recorder, name):
    sizes = [*random.Random(name).sample(range(1, 300), 60), 0]
    served = 0
    for size in sizes:
        misses = plans.misses
        _, launches = recorder.of(CALLS[name], uninitialised, size)
        served += plans.misses == misses
        assert launches == recorder.of(in_python, CALLS[name], uninitialised, size)[1], size
    assert served >= 10


@pytest.mark.parametrize("name", CALLS)
def test_a_template_gives_the_bits_of_the_python_path(recorder, name):
    for size in range(133, 200, 4):
        CALLS[name](uninitialised, size)
    recorder.runs = True
    misses = plans.misses
    result = CALLS[name](random_values, 201)
    assert plans.misses == misses
    assert bytes_of(result) == bytes_of(in_python(CALLS[name], random_values, 201))


def test_a_new_token_count_compiles_nothing_and_agrees_with_torch(recorder):
    def check(size):
        x = random_values(size, 64)
        indices = torch.arange(size) * 7 % size
        quantised = per_token(x)
        scale = x.abs().amax(1, keepdim=True) / 448
        codes = (x / scale).to(torch.float8_e4m3fn)
        assert bytes_of(quantised.values.data) == bytes_of(codes)
        assert torch.equal(rs.dequantize(quantised), codes.float() * scale)
        assert torch.equal(rs.ascontiguous(x.T), x.T)
        assert torch.equal(rs.reorder(x, "aB16b", dtype="f16").data, x.half().view(size, 4, 16))
        assert torch.equal(rs.take(x, indices), x[indices])
        cache = torch.zeros(200, 64)
        slots = torch.arange(size).flip(0) + 2
        assert torch.equal(rs.put(cache.clone(), slots, x), cache.index_copy(0, slots, x))
        assert torch.equal(rs.concatenate([x, x[3:]]), torch.cat([x, x[3:]]))
        torch.testing.assert_close(rs.softmax(x), x.softmax(1))

    recorder.runs = True
    for size in (133, 137, 141):
        check(size)
    misses = plans.misses
    kernels = set(recorder.kernels)
    for size in (145, 173, 173, 173):
        check(size)
    assert plans.misses == misses
    assert recorder.kernels == kernels


@pytest.mark.parametrize(
    ("name", "max_kernels", "max_planned"),
    [
        ("convert", 1, 4),
        ("softmax rows", 2, 4),
        ("fp8 per token", 2, 4),
        ("mxfp4", 2, 4),
        ("dequantize", 4, 8),
        ("take", 2, 4),
        ("put", 2, 4),
        ("concatenate", 2, 4),
        ("rearrange", 24, 32),
        ("softmax row length", 48, 52),
        ("transpose", 80, 90),
    ],
)
def test_two_thousand_sizes_need_few_kernels_and_few_plans(recorder, name, max_kernels, max_planned):
    misses = plans.misses
    for size in range(1, 2001):
        CALLS[name](uninitialised, size)
    assert len(recorder.kernels) <= max_kernels
    assert plans.misses - misses <= max_planned


def warmed_up(call):
    """Make the call on enough sizes that it has a template."""
    for size in range(100, 106):
        call(size)
    misses = plans.misses
    call(106)
    assert plans.misses == misses


def test_a_template_is_not_used_for_offsets_past_32_bits(recorder):
    memory = torch.empty(1 << 32, dtype=torch.uint8)  # It is never touched.

    def width(rows, stride=1 << 10):
        _, ((kernel, _, _),) = recorder.of(rs.ascontiguous, memory.as_strided((rows, 64), (stride, 1)))
        return kernel.types[-1]

    warmed_up(width)
    assert [width(107), width(107, 1 << 25), width(108, 1 << 25), width(109)] == ["i32", "i64", "i64", "i32"]


def test_a_template_specialises_on_the_alignment_of_each_call(recorder):
    memory = random_values(200 * 64)
    warmed_up(lambda rows: rs.softmax(memory[: rows * 64].view(rows, 64)))
    recorder.runs = True
    for shift, alignment in ((1, 4), (2, 8), (4, 16)):
        x = memory[shift:][: 110 * 64].view(110, 64)
        result, ((kernel, _, _),) = recorder.of(rs.softmax, x)
        assert f"address0, tl.int64).to(tl.pointer_type(tl.int32)), {alignment})" in kernel.text
        torch.testing.assert_close(result, x.softmax(1))


def test_a_template_refuses_elements_that_are_not_aligned(recorder):
    memory = torch.zeros(1000, dtype=torch.uint8)

    def copy(count, shift=0):
        return rs.reorder(rs.Tensor(memory[shift:][: 4 * count], rs.Layout(count)))

    warmed_up(lambda size: copy(2 * size + 1))
    with pytest.raises(rs.LayoutError, match="multiples of 4"):
        copy(215, shift=1)


def test_a_template_checks_bounds_overlap_and_gradients_and_bumps_versions(recorder):
    def reverse_pairs(x, out):
        return rs.rearrange(x, "n (a b) -> n (b a)", a=2, out=out)

    warmed_up(lambda rows: reverse_pairs(uninitialised(rows, 16), uninitialised(rows, 16)))
    recorder.runs = True
    x, out = random_values(110, 16), torch.zeros(110, 16)
    want = x.view(110, 2, 8).mT.reshape(110, 16)
    assert torch.equal(reverse_pairs(x, out), want)
    assert out._version == 1
    assert torch.equal(reverse_pairs(x, x), want)

    shrunk = torch.zeros(111, 16)
    shrunk.untyped_storage().resize_(64)
    with pytest.raises(rs.LayoutError, match="shrunk"):
        reverse_pairs(random_values(111, 16), shrunk)
    with pytest.raises(rs.Error, match="gradient"):
        reverse_pairs(torch.zeros(112, 16, requires_grad=True), torch.zeros(112, 16))


def test_a_failed_launch_raises_its_error_and_leaks_no_reference(recorder):
    cache = random_values(9, 16)
    warmed_up(lambda count: rs.take(cache, torch.zeros(count, dtype=torch.int64)))
    recorder.runs = True
    out = weakref.ref(rs.take(cache, torch.zeros(107, dtype=torch.int64)))
    references = sys.getrefcount(cache)
    with pytest.raises(Exception, match="out of range"):
        rs.take(cache, torch.full((108,), 9))
    assert (out(), sys.getrefcount(cache)) == (None, references)


def test_a_result_of_a_template_can_be_read_under_a_tracer(recorder):
    warmed_up(lambda rows: per_token(uninitialised(rows, 64)))
    quantised = per_token(uninitialised(107, 64))
    graph = make_fx(lambda x: x * quantised.shape[0])(torch.ones(1))
    assert graph(torch.ones(1)).item() == 107


def test_templates_are_bounded_and_forgotten(recorder, monkeypatch):
    def queue_count():
        gc.collect()
        return sum(type(thing) is KernelQueue for thing in gc.get_objects())

    monkeypatch.setattr(families, "MAX_TEMPLATES", 4)
    monkeypatch.setattr(operation, "MAX_TEMPLATES", 4)
    before = queue_count()
    for length in range(1, 600):  # These miss often enough for over four traces.
        rs.softmax(uninitialised(3, length))
    assert [len(family[1]) for family in plans.families if family] == [4]
    assert queue_count() > before
    forget_plans()
    assert queue_count() == before
