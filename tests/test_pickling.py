"""A pickle holds a tensor's own elements, and names one function."""

import pickle
import pickletools

import numpy as np
import pytest
import torch

import restride as rs
from restride import Layout

SECRET = 0xEE


def reopened(tensor):
    return pickle.loads(pickle.dumps(tensor))


@pytest.mark.parametrize("as_array", [np.array, torch.tensor])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: rs.Tensor(x[:, :1]),
        lambda x: rs.Tensor(x)[::-1, :1],
        lambda x: rs.Tensor(x)[5, :1],
        lambda x: rs.Tensor(x, Layout((8, 3), strides=(64, 0), dtype="u8")),
        lambda x: rs.Tensor(x, Layout((4, 3), strides=(64, 64), dtype="u8")),
        lambda x: rs.Tensor(x, Layout((3, 2), blocks=[[(2, 64), (2, 256)], [(2, 128)]], dtype="u8")),
        lambda x: rs.Tensor(x[:1], Layout.parse("u8[1]:strides(1)+63")),
        lambda x: rs.Tensor(x)[:0],
    ],
)
def test_neighbours_are_left_out(as_array, view):
    table = np.full((8, 64), SECRET, np.uint8)
    table[:, 0] = np.arange(1, 9)
    tensor = view(as_array(table))
    assert bytes([SECRET] * 4) not in pickle.dumps(tensor)
    copy = reopened(tensor)
    assert (type(copy.data), copy.unpack().tolist()) == (type(tensor.data), tensor.unpack().tolist())
    assert SECRET not in copy.data.reshape(-1).tolist()
    assert copy.layout == tensor.layout or (tensor.layout.is_overlapping and copy.layout.is_contiguous)


def test_the_other_half_of_a_shared_byte_is_left_out():
    middle = rs.Tensor(np.uint8([0x1E, 0x32, 0xE4])).view("u4")[1:5]
    assert reopened(middle).data.tolist() == [0x10, 0x32, 0x04]


def test_padding_is_kept_and_a_column_is_small():
    assert reopened(rs.reorder(np.int8([[1, 2, 3]]), "aB4b", fill=9)).data.ravel().tolist() == [1, 2, 3, 9]
    assert len(pickle.dumps(rs.Tensor(np.ones((100, 10_000), np.uint8)[:, :1]))) < 1000


def test_the_parts_of_a_quantized_tensor_leave_their_neighbours_out():
    values = np.full((2, 64), 0x6E, np.int8)
    values[:, :2] = [[1, 2], [3, 4]]
    q = rs.Quantized(values[:, :2], np.float32(2), "int8")
    assert b"nnnn" not in pickle.dumps(q)
    assert rs.dequantize(reopened(q)).tolist() == [[2, 4], [6, 8]]


def test_a_pickle_names_one_module_of_ours():
    layout = Layout((2, 32), "aB8b")
    problem = rs.ReorderProblem(layout, layout)
    values = [
        layout,
        layout.dtype,
        rs.plan(problem),
        rs.empty(layout, torch.ones(1)),
        rs.quantize(np.ones(32), "mxfp4"),
    ]
    texts = {argument for _, argument, _ in pickletools.genops(pickle.dumps(values)) if isinstance(argument, str)}
    assert {text for text in texts if text.startswith("restride")} == {"restride.pickling"}


def test_a_later_releases_pickle_is_refused():
    with pytest.raises(rs.Error, match="Upgrade restride"):
        pickle.loads(pickle.dumps(Layout(1)).replace(b"layout", b"future"))
