"""A user's program, written against the first release. `program.txt` is what it printed there."""

import dask.array as da
import ml_dtypes
import numpy as np
import torch

import restride as rs

X = (np.arange(2 * 5 * 3, dtype=np.float32).reshape(2, 5, 3) * 7 % 11 - 5) / 2
ROWS = np.float32([0.5, 2]).reshape(2, 1, 1)


def show(value):
    if isinstance(value, rs.Tensor):
        print(value.layout, end=" ")
        value = value.data
    kind = type(value).__name__
    if isinstance(value, torch.Tensor):
        value = value.detach().double()
    print(kind, tuple(value.shape), (np.asarray(value).astype(float).round(2) + 0).ravel().tolist())


def refused(call):
    try:
        call()
    except rs.Error as error:
        print("refused", isinstance(error, rs.LayoutError), isinstance(error, rs.DTypeError))
    else:
        print("accepted")


def verbs(wrap):
    x = wrap(X)
    show(rs.ascontiguous(x.swapaxes(0, 2)))
    show(rs.ascontiguous(x=x[:, ::2], dtype="s8"))
    show(rs.reorder(x, "aBc4b", fill=-1))
    show(rs.reorder(x=x, to="chw", axes="hwc", dtype=np.float16))
    show(rs.reorder(x, rs.Layout(X.shape, "cba", offset=2)))
    show(rs.reorder(x, rs.Layout(X.shape, "cba", offset=2), out=wrap(np.zeros(32, np.float32))))
    show(rs.reorder(x, "aBc4b", out=wrap(np.ones(192, np.uint8))))
    show(rs.reorder(x, dtype="s4", dst_scale=wrap(ROWS), dst_zero_point=1, rounding="away"))
    show(rs.reorder(x, dtype="u8", dst_scale=[[[0.5], [1]]], dst_zero_point=[[[9, 8, 7]]], group_shape=(1, 3, 1)))
    show(rs.reorder(x, dtype="f8_e5m2", src_scale=np.float32(3e4), saturate=False))
    show(rs.reorder(rs.reorder(x, dtype="s8"), dtype="f32", src_scale=wrap(ROWS)[0, 0, 0], src_zero_point=True))
    show(rs.reorder(x, out=wrap(np.ones(X.shape)), beta=0.5, src_scale=wrap(ROWS[:1])))
    show(rs.reorder(x, out=wrap(np.full(X.shape, np.nan)), beta=0.0, src_scale=rs.Tensor(wrap(ROWS))))
    for forward, backward in ((rs.softmax, rs.softmax_backward), (rs.log_softmax, rs.log_softmax_backward)):
        show(y := forward(x, axis=1))
        show(forward(x=x, axis=[0, -1], dtype="f64", alpha=2.0, masked="zero"))
        show(forward(x, np.int64(1), out=wrap(np.ones(X.shape)), beta=np.float32(2), alpha=wrap(ROWS)[0, 0, 0]))
        show(forward(rs.reorder(x, "aBc4b"), 1, dtype="s8", dst_scale=1 / 16))
        show(backward(y=y, dy=x, axis=1, dtype="f64", alpha=-1))
        show(backward(y, rs.reorder(x, "cab"), 1, out=wrap(np.ones(X.shape)), beta=1))
    t = rs.empty(layout=rs.Layout((2, 3), "aB4b", dtype="s16"), like=x, fill=7)
    show(rs.reorder(x[:, 0], out=t, fill=5))
    report = rs.check_padding(tensor=t, value=None)
    print(report.ok, report.count, report.expected, report.layout, [tuple(each) for each in report.offenders])
    show(rs.fill_padding(tensor=t, value=3))
    show(rs.zero_pad(tensor=t)[1:].unpack())
    for bad in ({"beta": 1}, {"dst_scale": 0}, {"dst_scale": wrap(0 * ROWS)}, {"src_scale": 1e60}, {"dtype": [1]}):
        refused(lambda bad=bad: rs.reorder(x, **bad))
    for bad in ({"axis": 1.0}, {"alpha": ROWS}, {"alpha": np.nan}, {"masked": None}, {"dst_scale": ROWS}):
        refused(lambda bad=bad: rs.softmax(x, **bad))


def plans():
    plain, blocked = rs.Layout(X.shape), rs.Layout(X.shape, "aBc4b", dtype="s8")
    problem = rs.ReorderProblem(src=plain, dst=blocked, dst_scale=(2, 1, 1), dst_zero_point=(), accumulate=True)
    plan, t = rs.plan(problem=problem, device="cpu"), rs.reorder(X, blocked, dtype="s8")
    print(plan.problem.key, plan.device, rs.ReorderProblem.from_key(problem.key) == problem)
    show(plan(X, dst=t, fill=9, beta=1, dst_zero_point=2, dst_scale=ROWS))
    show(plan(X, t, beta=0, dst_zero_point=np.ones((1, 1, 1)), dst_scale=ROWS, src_scale=None))
    refused(lambda: plan(X, t, beta=1))
    refused(lambda: plan(X))
    show(rs.plan(rs.PaddingProblem(layout=blocked))(t, fill=4))
    forward = rs.plan(rs.SoftmaxProblem(src=plain, dst=plain, axis=1, log=True, masked="zero"))
    show(y := forward(X, np.empty_like(X), alpha=2))
    refused(lambda: forward(X, y, fill=0))
    show(rs.plan(rs.SoftmaxBackwardProblem(y=plain, dy=plain, dx=plain, axis=(0, 1)))(y=y, dy=X, dx=y))
    found = rs.tune(problem=problem, seconds=0.01)
    print(found.key, found.tried > 0, found.default_time > 0, found.best_time > 0, found.kept == bool(found.choices))


def neighbours():
    x = torch.tensor(X, requires_grad=True)
    (rs.softmax(x=rs.ascontiguous(x.mT, dtype="f64"), axis=2, alpha=3) * x.mT).sum().backward()
    show(x.grad)
    lazy = da.from_array(X, (1, 2, 3))
    show(rs.reorder(x=lazy, to="aBc4b", dst_scale=ROWS))
    show(rs.ascontiguous(x=lazy.T, dtype="s8"))
    show(rs.log_softmax_backward(y=rs.log_softmax(x=lazy, axis=1), dy=X, axis=1))
    show(rs.ascontiguous(X.astype(ml_dtypes.int4).T, "s8"))
    show(rs.Tensor(buffer=bytes(range(9)), layout=rs.Layout((2, 3), "aB4b", dtype="u8"), exact=False))


verbs(np.array)
verbs(torch.tensor)
plans()
neighbours()
