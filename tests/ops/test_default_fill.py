"""A format whose vendor states a fill gets it by default, from every call that writes padding."""

import pickle

import dask.array as da
import numpy as np
import pytest

import restride as rs
from restride import Layout

SCALES = np.arange(1, 7, dtype=np.uint8).reshape(2, 3)
AITER = Layout((2, 3), "aiter:scales", dtype="u8")


def dirty():
    return rs.Tensor(np.full(AITER.nbytes, 200, np.uint8), AITER)


def padding_of(tensor):
    """Every byte that is not one of the six scales."""
    data = np.asarray(tensor.data).reshape(-1).view(np.uint8)
    assert (len(data), np.isin(data, SCALES).sum()) == (2048, 6)
    return set(data[~np.isin(data, SCALES)].tolist())


@pytest.mark.parametrize(
    "call",
    [
        lambda: rs.reorder(SCALES, "aiter:scales"),
        lambda: rs.reorder(rs.Tensor(SCALES).view("e8m0"), "aiter:scales"),
        lambda: rs.reorder(SCALES * 2.0, "aiter:scales", dtype="u8", dst_scale=2),
        lambda: rs.reorder(SCALES, Layout.parse(str(AITER))),
        lambda: rs.reorder(SCALES, pickle.loads(pickle.dumps(AITER))),
        lambda: rs.reorder(SCALES, out=dirty()),
        lambda: rs.reorder(SCALES.T, out=dirty().transpose()[...]).transpose(),
        lambda: rs.reorder(da.from_array(SCALES), "aiter:scales"),
        lambda: rs.concatenate([SCALES[:1], SCALES[1:]], to="aiter:scales"),
        lambda: rs.take(SCALES, [1, 0], to="aiter:scales"),
        lambda: rs.rearrange(SCALES.T, "c r -> r c", out=dirty()),
        lambda: rs.plan(rs.ReorderProblem(Layout.of(SCALES), AITER))(SCALES, dirty()),
        lambda: rs.fill_padding(rs.reorder(SCALES, "aiter:scales", fill=9), None),
    ],
)
def test_the_padding_holds_the_vendors_fill(call):
    assert padding_of(call()) == {0x7F}


def test_a_given_fill_wins_and_an_equal_layout_has_none():
    assert padding_of(rs.reorder(SCALES, AITER, fill=0)) == {0}
    assert padding_of(rs.zero_pad(rs.reorder(SCALES, AITER).view("e8m0"))) == {0}
    bare = Layout((2, 3), blocks=AITER.written_blocks, dtype="u8")
    assert [padding_of(rs.reorder(SCALES, each)) for each in (AITER, bare)] == [{0x7F}, {0}]
    outs = [rs.empty(each) for each in (AITER, bare)]
    assert [padding_of(rs.reorder(SCALES, out=out)) for out in outs] == [{0x7F}, {0}]


def test_check_padding_expects_it():
    assert rs.check_padding(rs.empty(AITER)).ok
    assert rs.check_padding(rs.zero_pad(rs.empty(AITER))).count == 2042


@pytest.mark.parametrize(("flags", "bits"), [([], 0x7F), (["--fill", "0"], 0), (["--fill", "0x0"], 0)])
def test_files(cli, tmp_path, flags, bits):
    np.save(source := tmp_path / "in.npy", SCALES)
    assert cli("convert", source, "--to", "aiter:scales", *flags, "-o", packed := tmp_path / "out.bin")[0] == 0
    assert (padding_of(rs.load(packed)), cli("check", packed)[0]) == ({bits}, 0)


def test_a_fill_in_a_text_must_fit_the_type():
    with pytest.raises(rs.LayoutError, match="more bits than u8"):
        Layout.parse("u8[3]:blocks((4,1)),fill=0x100")
