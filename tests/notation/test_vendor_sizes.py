"""Buffers are as long as the vendor reads."""

import pickle

import dask.array
import numpy as np
import pytest

import restride as rs
from restride import Layout


def rows(x, nbytes):
    """Each row of a matrix, and then zeros up to a multiple of so many bytes."""
    return b"".join(row.tobytes() + bytes(-row.nbytes % nbytes) for row in x)


def planes(x):
    return rows(x.reshape(-1, x.shape[-1]), 64)


def pixels_of_4(x, nbytes=64):
    padded = np.pad(x, [(0, 0), (0, 4 - x.shape[1]), (0, 0), (0, 0)])
    return rows(padded.transpose(0, 2, 3, 1).reshape(-1, 4 * x.shape[-1]), nbytes)


def mat(x):
    return rows(x.reshape(len(x), -1), 16)


# The bytes up to the last slot, and those that the vendor reads.
CASES = [
    ("tensorrt:DLA_LINEAR", "float16", (1, 3, 4, 5), planes, 714, 768),
    ("tensorrt:DLA_LINEAR", "int8", (1, 1, 1, 5), planes, 5, 64),
    ("tensorrt:DLA_LINEAR", "int8", (2, 1, 2, 64), planes, 256, 256),
    ("tensorrt:DLA_HWC4", "int8", (1, 3, 4, 5), pixels_of_4, 212, 256),
    ("tensorrt:DLA_HWC4,align=32", "int8", (1, 3, 1, 5), lambda x: pixels_of_4(x, 32), 20, 32),
    ("tensorrt:CHW4,align=64", "int8", (2, 3, 4, 5), pixels_of_4, 468, 512),
    ("ncnn:mat,elempack=1", "float32", (4, 5, 9), mat, 756, 768),
    ("ncnn:mat,elempack=1", "float32", (1, 3, 3), mat, 36, 48),
    ("ncnn:mat,elempack=4", "float16", (4, 1, 3), lambda x: mat(x.transpose(1, 2, 0)), 24, 32),
    ("ncnn:mat2d,elempack=1,align=16", "float32", (3, 3), lambda x: mat(x[None]), 36, 48),
    ("ncnn:mat2d,elempack=4,align=16", "float16", (4, 3), lambda x: mat(x.T[None]), 24, 32),
]


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}{case[2]}")
def case(request):
    format, dtype, shape, pack, short, whole = request.param
    x = (np.arange(np.prod(shape)) % 100 + 1).astype(dtype).reshape(shape)
    assert len(pack(x)) == whole
    return x, format, Layout(shape, format, dtype=dtype), pack(x), short


def test_new_tensors_have_the_vendors_size(case):
    x, format, layout, want, short = case
    bare = Layout(x.shape, blocks=layout.written_blocks, dtype=x.dtype)
    assert (layout.nbytes, bare.nbytes, bare) == (len(want), short, layout)
    assert rs.empty(layout).data.tobytes()[short:] == want[short:]
    for to in (format, layout, Layout.parse(str(layout)), pickle.loads(pickle.dumps(layout))):
        assert rs.reorder(x, to).data.tobytes() == want
    assert pickle.loads(pickle.dumps(rs.reorder(x, format))).data.tobytes() == want
    assert layout.transpose().nbytes == layout.reshape(1, *x.shape).nbytes == len(want)
    assert rs.ReorderProblem(Layout.of(x), layout).key == rs.ReorderProblem(Layout.of(x), bare).key


def test_the_cache_tells_apart_layouts_that_differ_only_in_trailing_padding():
    x = np.ones((2, 3), np.uint8)
    sizes = [rs.reorder(x, Layout.parse(f"u8[2,3]:strides(8,1){suffix}")).data.size for suffix in ("", "+5", "+1", "")]
    assert sizes == [11, 16, 12, 11]


def test_a_buffer_needs_the_trailing_padding_and_nothing_past_the_last_slot_is_written(case):
    x, format, layout, want, short = case
    assert np.array_equal(rs.Tensor(want, layout).unpack(), x)
    memory = np.frombuffer(bytearray(short) + b"\xff" * 99, np.uint8)
    rs.reorder(x, format, out=memory[: len(want)])
    rs.reorder(x, out=rs.zero_pad(rs.Tensor(memory[: len(want)], layout)))
    assert memory.tobytes() == want[:short] + b"\xff" * 99
    with pytest.raises(rs.LayoutError, match=f"needs {len(want)}"):
        rs.Tensor(want[:-1], layout)


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".safetensors"])
def test_files_get_the_trailing_padding_and_open_without_it(case, suffix, tmp_path, cli):
    x, format, layout, want, short = case
    source, new, again, old = (tmp_path / name for name in ("x.npy", f"new{suffix}", f"again{suffix}", f"old{suffix}"))
    np.save(source, x)
    assert cli("convert", str(source), "--to", format, "-o", str(new))[0] == 0
    rs.save(again, rs.load(new))
    assert new.read_bytes().endswith(want)
    assert again.read_bytes() == new.read_bytes()
    rs.save(old, rs.Tensor(want[:short], Layout(x.shape, blocks=layout.written_blocks, dtype=x.dtype)))
    for path, size in ((new, len(want)), (old, short)):
        assert rs.load(path).data.tobytes() == want[:size]
    assert np.array_equal(rs.load(new, layout).unpack(), x)


def test_a_dump_with_no_sidecar_needs_the_vendors_size(case, tmp_path):
    _, _, layout, want, _ = case
    (path := tmp_path / "x.bin").write_bytes(want)
    assert rs.load(path, layout).data.tobytes() == want
    path.write_bytes(want[:-2])
    with pytest.raises(rs.LayoutError, match=f"needs {len(want)}"):
        rs.load(path, layout)


def test_guess_finds_a_dump_after_a_header(case):
    x, _, layout, want, _ = case
    assert layout in list(rs.guess(b"\x7f" * 16 + want, x))


def test_strides_that_the_user_gives_leave_no_trailing_padding():
    assert Layout((2, 3), strides=(8, 1), dtype="u8").nbytes == 11
    assert Layout((2, 3), "ab", pitch={0: 8}, dtype="u8").nbytes == 11
    assert Layout((2, 3), "cublaslt:ROW,ld=8", dtype="u8").nbytes == 11
    assert Layout((1, 2, 3), "tensorrt:DLA_LINEAR", pitch={"h": 128}, dtype="u8").nbytes == 131
    assert Layout.parse("f16[1,3,4,5]:strides(384,128,32,1)").nbytes == 714
    assert Layout((0, 2, 3), "tensorrt:DLA_LINEAR").nbytes == 0


def test_one_plane_is_still_an_array_and_a_surplus_is_still_refused():
    x, layout = np.arange(9, dtype="f4").reshape(1, 3, 3), Layout((1, 3, 3), "ncnn:mat,elempack=1", offset=2)
    t = rs.reorder(x, layout)
    assert (np.asarray(t).tolist(), t.data.tolist()) == (x.tolist(), [0, 0, *range(9), 0, 0, 0])
    assert rs.explain(layout).as_dict()["nbytes"] == 56
    with pytest.raises(rs.LayoutError, match="exact=False"):
        rs.Tensor(bytes(60), layout)


def test_a_dask_array_cannot_hold_trailing_padding():
    with pytest.raises(rs.LayoutError, match="trailing padding"):
        rs.reorder(dask.array.ones((1, 3, 3), dtype="f4"), "ncnn:mat,elempack=1")


def test_a_file_with_trailing_padding_opens_under_an_equal_layout_with_none(tmp_path):
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    rs.save(tmp_path / "x.bin", rs.reorder(x, "ncnn:mat2d,elempack=1,align=16"))
    assert rs.load(tmp_path / "x.bin", rs.Layout((3, 3))).unpack().tolist() == x.tolist()
    assert rs.reorder(x, "ncnn:mat2d,elempack=1").data.tolist() == x.tolist()
