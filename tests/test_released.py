"""What was written against the first release still runs, and what it stored still opens. See data/README.md."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import restride as rs
from restride import Layout
from restride.moved import MOVED

from support.surface import surface

V1 = Path(__file__).parent / "data/v1"
X = np.arange(6, dtype=np.float32).reshape(2, 3)
PLAIN, BLOCKED = Layout((2, 3)), Layout((2, 3), "aB4b", dtype="s8")
PROBLEMS = {
    "reorder": rs.ReorderProblem(PLAIN, BLOCKED, dst_scale=(2, 1), rounding="away"),
    "padding": rs.PaddingProblem(BLOCKED),
    "softmax": rs.SoftmaxProblem(PLAIN, PLAIN, 1, log=True),
    "backward": rs.SoftmaxBackwardProblem(PLAIN, PLAIN, PLAIN, 0),
}
LOG_SOFTMAX = [[-2.407606, -1.407606, -0.407606]] * 2
BACKWARD = X * (X - (X * X).sum(0))


def opened(name):
    return pickle.loads((V1 / f"pickles/{name}.pickle").read_bytes())


def test_every_public_name_argument_and_flag_is_still_there():
    assert set((V1 / "surface.txt").read_text().splitlines()) - surface() == set()


@pytest.mark.parametrize("name", ["problems", "dask_tasks"])
def test_a_pickle_opens_in_a_process_that_has_not_imported_restride(python, name):
    code = f"import pickle; print(len(pickle.load(open({str(V1 / f'pickles/{name}.pickle')!r}, 'rb'))))"
    assert int(python(code)) == len(opened(name))


def test_layouts_problems_and_plans():
    assert list(map(str, opened("layouts"))) == ["f32[2,3]:ab", "s8[2,3]:aB4b", "f32[2,1,3]:strides(1,2,-2)@8", "s8"]
    assert opened("problems") == PROBLEMS
    for plans in (opened("plans"), {name: rs.plan(problem) for name, problem in opened("problems").items()}):
        t = plans["reorder"](X, rs.empty(BLOCKED), dst_scale=[[2], [1]])
        assert plans["padding"](t, fill=9).data.ravel().tolist() == [0, 1, 1, 9, 3, 4, 5, 9]
        np.testing.assert_allclose(plans["softmax"](X, X.copy()), LOG_SOFTMAX, 1e-5)
        np.testing.assert_allclose(plans["backward"](X, X, X.copy()), BACKWARD)


def test_tensors():
    padded, mirrored, of_torch, nibbles, sliced = opened("tensors")
    assert padded.data.ravel().tolist() == [0, 1, 2, 7, 3, 4, 5, 7]
    assert (mirrored.unpack().tolist(), sliced.unpack().tolist()) == ([[2, 1, 0], [5, 4, 3]], [[3, 4, 5]])
    assert torch.equal(of_torch.data, torch.tensor(X.T, dtype=torch.bfloat16))
    assert nibbles.data.tolist() == [0x10, 0x32, 0x54]


def test_reports_errors_and_functions():
    padding, difference, guess, explanation, tuning = opened("reports")
    assert (padding.count, difference.worst.at, guess[0]) == (2, (1, 2), Layout((2, 3), "ba"))
    assert (str(explanation), tuning.kept, tuning.key) == (str(rs.explain(BLOCKED)), True, PROBLEMS["reorder"].key)
    text, scale, kind, index = opened("errors")
    assert (str(text).splitlines()[-2:], str(scale)[:17]) == (["    a?", "     ^"], "dst_scale holds 0")
    assert (isinstance(kind, rs.DTypeError), isinstance(index, IndexError)) == (True, True)
    assert all(value is getattr(rs, name) for name, value in opened("functions").items())


def test_the_tasks_of_dasks_graphs():
    tasks = opened("dask_tasks")
    chunk = tasks["reorder"](X, np.float32([[1], [0.5]]))
    assert (chunk.ravel().tolist(), tasks["unpack"](chunk)[1].tolist()) == ([0, 1, 2, 7, 6, 8, 10, 7], [6, 8, 10, 7])
    assert tasks["contiguous"](X.T).tobytes() == bytes([0, 3, 1, 4, 2, 5])
    np.testing.assert_allclose(tasks["softmax"](X) / 2, LOG_SOFTMAX, 1e-5)
    np.testing.assert_allclose(tasks["backward"](X, X), BACKWARD)


def test_new_pickles_name_nothing_that_has_moved():
    assert not [old for old in MOVED if f"restride.{old}".encode() in pickle.dumps([rs.plan(PROBLEMS["reorder"])])]
