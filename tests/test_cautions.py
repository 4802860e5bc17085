"""Calls that keep their documented result, and warn. Any other warning fails a test, here as everywhere."""

import dask.array as da
import numpy as np
import pytest

import restride as rs

WIDE, FLOATS = np.array([1000, 70000]), np.float32([[0.1, 0.2, 0.3, 0.4]])
IMAGE = np.arange(72, dtype=np.float32).reshape(4, 6, 3)


def planes(out):
    return rs.reorder(IMAGE, "chw", axes="hwc", out=out)


@pytest.mark.parametrize(
    ("call", "words", "result"),
    [
        (lambda: rs.ascontiguous(WIDE, "i4"), "4 bits.*'int4' or 'int32'", [7, 7]),
        (lambda: rs.reorder(WIDE, dtype=" U8").unpack(), "8 bits.*'uint8' or 'uint64'", [255, 255]),
        (lambda: rs.ascontiguous(da.from_array(WIDE, 1), "i8").compute(), "'int64'", [127, 127]),
        (lambda: rs.reorder(da.from_array(WIDE, 1), dtype="i8").unpack().compute(), "'int64'", [127, 127]),
        (lambda: rs.reorder(FLOATS, dtype="s4", group_shape=(1, 2)).unpack(), "no scales are computed", [[0] * 4]),
        (lambda: rs.reorder(da.ones(2, chunks=1), group_shape=(2,)).unpack().compute(), "no scales", [1, 1]),
        (lambda: rs.reorder(np.float32([1.0009]), dtype="f16", rounding="trunc").data, "for integer", [1 + 2**-10]),
        (lambda: rs.reorder(np.float32([1.9]), dtype="e8m0", rounding="trunc").data, "for integer", [2]),
        (lambda: rs.reorder(WIDE, dtype="s8", saturate=False).data, "never wraps", [127, 127]),
        (lambda: rs.reorder(IMAGE, "cab", out=np.empty((3, 6, 4), "f4"))[0, 0], r"\(3, 4, 6\)", [0, 3, 6, 9]),
    ],
)
def test_every_such_call_warns_once_at_the_callers_line(call, words, result):
    for _ in range(2):
        with pytest.warns(UserWarning, match=words) as caught:
            assert call().tolist() == result
        assert [(each.filename, each.lineno) for each in caught] == [(__file__, call.__code__.co_firstlineno)]


def test_a_plan_warns_of_an_idle_option():
    plan = rs.plan(rs.ReorderProblem(rs.Layout((1, 4)), rs.Layout((1, 4)), rounding="away"))
    with pytest.warns(UserWarning, match="rounding='away'"):
        assert (plan(FLOATS, np.empty_like(FLOATS)) == FLOATS).all()


@pytest.mark.parametrize("verb", [rs.ascontiguous, lambda x, dtype: rs.reorder(x, dtype=dtype).data])
def test_a_type_that_is_named_beyond_doubt_is_silent(verb):
    with pytest.warns(UserWarning, match="8 bits"):
        verb(WIDE, "u8")
    for dtype in ("uint8", np.uint8, rs.Layout((), dtype="u8").dtype):
        assert verb(WIDE, dtype).tolist() == [255, 255]
    assert verb(WIDE, "s8").tolist() == [127, 127]
    assert verb(WIDE / 10, "u8").tolist() == [100, 255]
    assert verb(np.int8([5]), "u8").tolist() == [5]


def test_options_that_do_something_are_silent():
    assert rs.reorder(WIDE, dtype="u8", dst_scale=1000).data.tolist() == [1, 70]
    grouped = {"dtype": "s8", "dst_scale": np.float32([[0.1, 0.05]]), "group_shape": (1, 2), "rounding": "away"}
    assert rs.reorder(FLOATS, **grouped).data.tolist() == [[1, 2, 6, 8]]
    assert rs.reorder(da.from_array(FLOATS), **grouped).data.compute().tolist() == [[1, 2, 6, 8]]


@pytest.mark.parametrize(
    "out",
    [*[np.empty(shape, "f4") for shape in (72, (3, 4, 6), (3, 24), (1, 3, 2, 2, 6))], np.empty((2, 144), "u1")],
)
def test_storage_of_a_fitting_shape_is_silent(out):
    assert planes(out).tobytes() == IMAGE.transpose(2, 0, 1).tobytes()


def test_storage_with_room_before_the_tensor_is_silent():
    assert rs.reorder(FLOATS, rs.Layout((1, 4), offset=6), out=np.zeros((2, 5), "f4"))[1, 1] == FLOATS[0, 0]


def test_convert_warns_of_a_name_that_numpy_reads_otherwise(cli, tmp_path):
    np.save(source := tmp_path / "wide.npy", WIDE)
    code, _, errors = cli("convert", source, "--to", "a", "--to-dtype", "i8", "-o", tmp_path / "narrow.npy")
    assert (code, np.load(tmp_path / "narrow.npy").tolist()) == (0, [127, 127])
    assert "'int64'" in errors


def test_a_warning_that_is_an_error_comes_before_anything_is_written():
    with pytest.raises(UserWarning):
        planes(out := np.zeros((3, 6, 4), "f4"))
    assert not out.any()
