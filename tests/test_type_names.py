"""Names that NumPy reads as another type, and the conversions on which `ascontiguous` and NumPy would disagree."""

import pickle

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
import torch

import restride as rs
from restride import Layout

WIDE = np.array([1000.0, 3.0])
LIKE_NUMPY = [
    rs.ascontiguous,
    lambda x, dtype: rs.ascontiguous(x.tolist(), dtype),
    lambda x, dtype: rs.ascontiguous(x.astype("M8[s]" if dtype == "u8" else ">f8"), dtype),
    lambda x, dtype: rs.ascontiguous(da.from_array(x, 1), dtype),
    lambda x, dtype: rs.ascontiguous(torch.tensor(x, requires_grad=True), dtype),
    lambda x, dtype: rs.ascontiguous(rs.Tensor(x), dtype),
    lambda x, dtype: rs.take(x, [0], dtype=dtype),
    lambda x, dtype: rs.concatenate([x, x], dtype=dtype),
    lambda x, dtype: rs.rearrange(x, "a -> a", dtype=dtype),
    lambda x, dtype: rs.rearrange(torch.tensor(x, requires_grad=True), "a -> a", dtype=dtype),
]
OUR_OWN = [
    lambda x, dtype: rs.reorder(x, dtype=dtype),
    lambda x, dtype: rs.reorder(da.from_array(x, 1), dtype=dtype),
    lambda x, dtype: rs.softmax(x, dtype=dtype, dst_scale=1),
    lambda x, dtype: Layout(x.shape, dtype=dtype),
    lambda x, dtype: rs.Tensor(x).view(dtype),
]


@pytest.mark.parametrize("call", LIKE_NUMPY + OUR_OWN)
@pytest.mark.parametrize(("name", "choices"), [("i4", "'int4'.*'int32'"), (" I8", "'int8'.*'int64'")])
def test_i4_and_i8_are_refused_everywhere(call, name, choices):
    with pytest.raises(rs.DTypeError, match=choices):
        call(WIDE, name)


@pytest.mark.parametrize("call", LIKE_NUMPY)
@pytest.mark.parametrize(
    ("name", "choices"),
    [("u4", "'uint4'.*'uint32'"), ("u8", "'uint8'.*'uint64'"), ("U16", "string.*'uint16'"), ("S8", "string.*'int8'")],
)
def test_functions_with_numpys_names_refuse_what_numpy_reads_otherwise(call, name, choices):
    with pytest.raises(rs.DTypeError, match=choices):
        call(WIDE, name)


def test_a_type_object_does_not_let_its_name_through_the_cache():
    x = np.array([1.0, 2.0])
    assert rs.ascontiguous(x, Layout((), dtype="u8").dtype).dtype == np.uint8
    with pytest.raises(rs.DTypeError, match="ambiguous"):
        rs.ascontiguous(x, "u8")


def test_unambiguous_spellings_work():
    assert rs.reorder(WIDE, dtype="u8").data.tolist() == [255, 3]
    assert rs.ascontiguous(WIDE, "<u4").dtype == rs.ascontiguous(WIDE, "uint32").dtype == np.uint32
    assert rs.ascontiguous(np.array(["12"]), np.dtype("U16")).tolist() == ["12"]


def test_stored_texts_keep_their_meaning():
    assert (Layout.parse("i8[2]").dtype, Layout.parse("I4[2]:a").dtype) == ("s8", "s4")
    assert rs.PaddingProblem.from_key("v1 padding layout=i8[2]:strides(1)").layout.dtype == "s8"
    assert pickle.loads(pickle.dumps(Layout.parse("u4[2]"))).dtype == "u4"


def test_a_command_refuses_i8(cli, tmp_path):
    np.save(source := tmp_path / "wide.npy", WIDE)
    code, _, errors = cli("convert", source, "--to-dtype", "i8", "-o", tmp_path / "narrow.npy")
    assert (code, "'int64'" in errors, (tmp_path / "narrow.npy").exists()) == (2, True, False)


ARRAY_CONSTRUCTORS = [
    lambda x: x,
    lambda x: np.repeat(x, 2)[::-2],
    lambda x: np.append(np.zeros(70_000, x.dtype), x),
    lambda x: rs.reorder(x, "A4a"),
]


@pytest.mark.parametrize("as_array", ARRAY_CONSTRUCTORS)
@pytest.mark.parametrize(
    ("value", "src", "dst"),
    [
        (1.75, np.float32, np.int32), (-1, np.int32, np.uint32), (2**31, np.int64, np.int32), (np.nan, "f8", np.int8),
        (2.0**31, np.float32, np.int32), (2.0**63, "f8", np.int64), (2**63, np.uint64, np.int64), (8, "i1", "int4"),
        (np.inf, np.float16, np.int64), (0.5, ml_dtypes.bfloat16, np.uint8), (-1, ml_dtypes.int4, np.uint8),
        (1.5, ml_dtypes.float4_e2m1fn, np.int8),
    ],
)  # fmt: skip
def test_ascontiguous_makes_only_exact_integers(as_array, value, src, dst):
    with pytest.raises(rs.LayoutError, match=r"restride\.reorder"):
        rs.ascontiguous(as_array(np.array([1, value, 2], src)), dst)
    assert rs.ascontiguous(as_array(np.array([3, 0, 3], src)), dst)[-3:].tolist() == [3, 0, 3]


def test_exactness_is_checked_for_every_array_library():
    x = np.float32([1, 1.7])
    for given in (x.tolist(), x.astype(">f4"), torch.tensor(x), torch.tensor(x, requires_grad=True)):
        with pytest.raises(rs.LayoutError, match=r"holds 1\.7"):
            rs.ascontiguous(given, "int32")
    with pytest.raises(rs.LayoutError, match=r"holds 1\.7"):
        rs.ascontiguous(da.from_array(x, 1), "int32").compute()


def test_token_ids_become_int32_and_stay_resizable():
    ids = torch.tensor([[0, 2**31 - 1], [-(2**31), 7]])
    assert torch.equal(rs.ascontiguous(ids.T, "int32"), ids.T.int())
    assert ids.untyped_storage().resizable()
