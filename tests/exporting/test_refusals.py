"""What `export` refuses. Each error names the cause, and no file is written."""

import pytest

import restride as rs

TRANSPOSE = rs.ReorderProblem(rs.Layout((4, 6)), rs.Layout((4, 6), "ba"))
ROWS = rs.Layout((4, 4))


def assert_refused(folder, message, problem=TRANSPOSE, name="f", **options):
    with pytest.raises(rs.Error, match=message):
        rs.export(problem, f"{folder}/{name}", **options)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("name", ["", "2d", "a-b", "f.o", "a b", "décode", "f\n", "f()", "f" * 201])
def test_a_name_that_is_no_c_identifier(name, tmp_path):
    assert_refused(tmp_path, "must be a C identifier", name=name)


@pytest.mark.parametrize(
    "name", ["int", "class", "main", "malloc", "memcpy", "_f", "a__b", "int8_t", "INT8_MAX", "restride_context"]
)
def test_a_reserved_name(name, tmp_path):
    assert_refused(tmp_path, "reserves that name", name=name)


@pytest.mark.parametrize("target", ["", "aarch64", "riscv64-linux-gnu", "aarch64-plan9", "x86_64-linux-gnux32", 3])
def test_an_unknown_target_lists_the_choices(target, tmp_path):
    assert_refused(tmp_path, "x86_64 or aarch64.*linux-gnu.*apple-macos.*windows-msvc", target=target)


@pytest.mark.parametrize(
    ("target", "cpu", "choice"),
    [("x86_64-linux-gnu", "cortex-a55", "x86-64-v3"), ("aarch64-linux-gnu", "znver4", "cortex-a55")],
)
def test_an_unknown_cpu_lists_the_choices(target, cpu, choice, tmp_path):
    assert_refused(tmp_path, f"Give one of: .*{choice}", target=target, cpu=cpu)


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        (ROWS, {}, "takes a problem"),
        (TRANSPOSE, {"alpha": 2}, "has no use for alpha="),
        (TRANSPOSE, {"force": True}, "has no use for force="),
        (rs.ReorderProblem(ROWS, ROWS, src_scale=()), {"src_scale": 2}, "takes src_scale as an argument"),
        (rs.ReorderProblem(ROWS, ROWS, accumulate=True), {}, "needs beta="),
        (rs.ReorderProblem(ROWS, ROWS, rounding="away"), {}, "rounding"),
        (rs.PaddingProblem(rs.Layout(3, "A4a", dtype="u8")), {"fill": 256}, "256"),
        (rs.SoftmaxProblem(ROWS, ROWS, 1), {"scale": float("nan")}, "scale"),
    ],
)
def test_a_bad_problem_or_number(problem, options, message, tmp_path):
    assert_refused(tmp_path, message, problem, **options)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (rs.ReorderProblem(rs.Layout(()), rs.Layout(())), "has no element along it"),
        (rs.ReorderProblem(rs.Layout((4, 4), strides=(1, 10)), ROWS), "a pitch after it"),
        (rs.SoftmaxProblem(ROWS, ROWS, 1, causal=True), "as many queries as keys"),
        (rs.QuantizeProblem(ROWS, "int8", group_shape=(4, 2)), "Write -1 for the whole dimension"),
        (rs.QuantizeProblem(rs.Layout(64), "gguf:Q8_0"), "only whole blocks"),
    ],
)
def test_a_problem_that_does_not_show_its_other_extents(problem, message, tmp_path):
    assert_refused(tmp_path, message, problem, dynamic=True)


def test_a_missing_folder(tmp_path):
    assert_refused(tmp_path, "does not exist", name="build/f")


@pytest.mark.parametrize("existing", ["f.h", "f.o"])
def test_a_file_is_replaced_only_on_request(existing, tmp_path):
    (tmp_path / existing).write_bytes(b"precious")
    with pytest.raises(rs.LayoutError, match="overwrite=True"):
        rs.export(TRANSPOSE, tmp_path / "f")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"precious"]
    assert rs.export(TRANSPOSE, tmp_path / "f", overwrite=True) == (tmp_path / "f.h", tmp_path / "f.o")
    assert b"precious" not in (tmp_path / existing).read_bytes()
