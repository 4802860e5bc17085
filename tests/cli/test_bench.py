import json

import numpy as np
import pytest

import restride as rs
from restride.drivers import bench, runner


def test_one_problem_as_a_table_and_as_json(cli):
    arguments = ("bench", "2x17x5x5", "--from", "nchw", "--to", "nChw16c", "--dtype", "bf16")
    code, out, _ = cli(*arguments)
    assert code == 0
    assert all(word in out for word in ("bf16 2x17x5x5", "nchw > nChw16c", "ok", "vs NumPy"))
    (case,) = json.loads(cli(*arguments, "--json")[1])["cases"]
    assert (case["ok"], set(case["seconds"])) == (True, {"restride", "numpy", "copy"})


def test_a_wrong_result_is_reported(cli, monkeypatch):
    monkeypatch.setattr(runner.Trial, "run", lambda self: None)
    code, out, errors = cli("bench", "8x8", "--to", "ba")
    assert (code, "FAILED" in out, "index (0, 0)" in errors) == (1, True, True)


@pytest.mark.parametrize("arguments", [["2x3", "--to", "abc"], ["2xx3"], ["2x3", "--dtype", "f33"], ["--to", "ba"]])
def test_bad_input_exits_with_2_and_no_traceback(cli, arguments):
    code, _, errors = cli("bench", *arguments)
    assert (code, errors[:7]) == (2, "error: ")


@pytest.mark.parametrize("formats", [("nchw", "nhwc"), ("nChw8c", "nchw"), ("nchw", "nChw16c"), ("nChw8c", "nChw16c")])
@pytest.mark.parametrize("channels", [17, 32])
def test_numpy_is_timed_on_the_same_job(formats, channels):
    trial = runner.Trial(runner.Task(rs.ReorderProblem(*(rs.Layout((2, channels, 3, 3), each) for each in formats))))
    trial.run = bench.library_baseline(np, trial)
    assert trial.check().ok


@pytest.mark.parametrize("format", ["nchw", "nhwc", "nChw8c"])
def test_numpy_is_timed_on_the_same_softmax(cli, format):
    layout = rs.Layout((2, 17, 3, 3), format)
    trial = runner.Trial(runner.Task(rs.SoftmaxProblem(layout, layout, 1)))
    trial.run = bench.library_baseline(np, trial, 1)
    assert trial.check().ok
    assert f"{format} > {format}, softmax" in cli("bench", "2x17x3x3", "--from", format, "--softmax", 1)[1]


@pytest.mark.slow
def test_the_built_in_shapes(cli):
    code, out, _ = cli("bench")
    assert (code, out.count(" ok ")) == (0, len(bench.REAL_SHAPES))
