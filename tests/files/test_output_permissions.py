"""Who can read an output, what a model's folder carries over, and what a failed write leaves behind."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import restride as rs
from restride.files import writing

from support import models

W = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
WEIGHTS = {"model.layers.0.mlp.up_proj.weight": W, "model.norm.weight": W[0]}
QUANTIZE = ("quantize", "m", "-o", "out", "--scheme", "FP8_DYNAMIC")
SUFFIXES = [".npy", ".safetensors", ".bin"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    usual = os.umask(0o022)
    yield
    os.umask(usual)


@pytest.fixture
def model():
    folder = models.save("m", WEIGHTS, {"model_type": "llama"})
    for path in folder.iterdir():
        path.chmod(0o644)
    return folder


@pytest.fixture
def temporary_modes(monkeypatch):
    """The modes that temporaries have while data is written to them."""
    seen = set()
    monkeypatch.setattr(writing, "check_intact", lambda: seen.update(map(mode, Path().glob(".*.tmp"))))
    return seen


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("source", "replaced", "want"),
    [(0o600, None, 0o600), (0o640, None, 0o640), (0o444, None, 0o644), (0o666, None, 0o644), (0o644, 0o600, 0o600),
     (0o600, 0o644, 0o600), (0o644, 0o664, 0o664)],
)  # fmt: skip
def test_an_output_is_no_more_readable_than_its_source_or_what_it_replaces(
    cli, temporary_modes, suffix, source, replaced, want
):
    np.save("x.npy", W)
    os.chmod("x.npy", source)
    if replaced:
        rs.save(f"y{suffix}", W)
        for path in Path().glob("y*"):
            path.chmod(replaced)
        temporary_modes.clear()
    assert cli("convert", "x.npy", "-o", f"y{suffix}", "--force")[0] == 0
    assert set(map(mode, Path().glob("y*"))) == temporary_modes == {want}


def test_a_file_of_scales_is_a_source_too(cli):
    np.save("x.npy", W)
    np.save("s.npy", W)
    os.chmod("s.npy", 0o600)
    assert (cli("convert", "x.npy", "--scale", "s.npy", "-o", "y.npy")[0], mode("y.npy")) == (0, 0o600)


def test_a_new_sidecar_is_as_private_as_its_dump(temporary_modes):
    Path("y.bin").touch(0o600)
    rs.save("y.bin", W)
    assert {mode("y.bin"), mode("y.bin.restride.json")} == temporary_modes == {0o600}


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file to any group")
def test_another_group_gains_no_access(cli):
    np.save("x.npy", W)
    os.chown("x.npy", -1, 4321)
    os.chmod("x.npy", 0o640)
    assert (cli("convert", "x.npy", "-o", "y.npy")[0], mode("y.npy")) == (0, 0o600)
    rs.save("x.npy", W)
    assert (os.stat("x.npy").st_gid, mode("x.npy")) == (4321, 0o640)


@pytest.mark.parametrize("protected", ["y.bin", "y.bin.restride.json"])
def test_a_read_only_target_is_refused(cli, protected):
    rs.save("y.bin", W)
    np.save("x.npy", -W)
    os.chmod(protected, 0o444)
    before = files_in(".")
    with pytest.raises(PermissionError, match="read-only") as caught:
        rs.save("y.bin", -W)
    assert caught.value.filename == protected
    assert cli("convert", "x.npy", "-o", "y.bin", "--force")[0] == 2
    assert files_in(".") == before


def test_a_sidecar_alone_is_not_overwritten():
    Path("n.bin.restride.json").write_text("mine")
    with pytest.raises(rs.LayoutError, match=r"n\.bin\.restride\.json already exists"):
        rs.save("n.bin", W, overwrite=False)
    assert files_in(".") == {"n.bin.restride.json": b"mine"}


@pytest.mark.parametrize(("private", "want"), [("m", 0o700), ("out", 0o700), (None, 0o755)])
def test_a_folder_is_no_more_readable_than_its_source_or_what_it_replaces(cli, model, temporary_modes, private, want):
    os.mkdir("out")
    if private:
        os.chmod(private, 0o700)
    assert cli(*QUANTIZE, "--force")[0] == 0
    assert (mode("out"), temporary_modes) == (want, {0o700})
    os.chmod("out", 0o555)
    assert "out: It is read-only" in cli(*QUANTIZE, "--force")[2]


def test_a_models_files_keep_their_modes(cli, model):
    (model / "notes").mkdir(0o700)
    modes = {"notes/a.txt": 0o640, "run.sh": 0o755, "config.json": 0o600, "model-00001-of-00002.safetensors": 0o600}
    for name, bits in modes.items():
        (model / name).touch()
        (model / name).chmod(bits)
    assert cli(*QUANTIZE)[0] == 0
    modes |= {"notes": 0o700, "model-00002-of-00002.safetensors": 0o644}
    assert {name: mode(f"out/{name}") for name in modes} == modes
    assert (cli("dequantize", "out", "-o", "one.safetensors")[0], mode("one.safetensors")) == (0, 0o600)


def test_further_weights_are_copied_but_not_hidden_files_or_other_saves(cli, model):
    further = ["2_Dense/model.safetensors", "3_Dense/pytorch_model.bin", "projector.safetensors", "sparse_linear.pt"]
    further += ["adapter_model.bin", "model-mtp.safetensors"]
    left_out = [".env", "2_Dense/.token", ".git/config", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    left_out += ["consolidated.safetensors", "model.fp16-00001-of-00002.safetensors", "tf_model.h5", "model.onnx"]
    for name in further + left_out:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    assert cli(*QUANTIZE)[::2] == (0, "")
    written = files_in("out")
    assert {name: written[name].decode() for name in further + left_out if name in written} == {n: n for n in further}


def test_one_file_of_weights_wins_over_a_stale_index(cli, model):
    safetensors.numpy.save_file({name: -each for name, each in WEIGHTS.items()}, model / "model.safetensors")
    assert cli(*QUANTIZE)[0] == 0
    assert set(files_in("out")) == {"config.json", "model.safetensors"}
    np.testing.assert_array_equal(models.load("out")[0]["model.norm.weight"], -W[0])


def test_an_index_that_lists_that_file_is_not_stale(model):
    (model / "model-00001-of-00002.safetensors").rename(model / "model.safetensors")
    index = model / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-00001-of-00002", "model"))
    assert rs.load(model).keys() == WEIGHTS.keys()


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="the simulation reads /proc")
@pytest.mark.parametrize("command", [QUANTIZE, ("convert", "m", "--tensor", "model.norm.weight", "-o", "y.bin")])
def test_a_failure_gives_its_cause_where_files_in_use_cannot_be_removed(cli, model, monkeypatch, command):
    """This simulates Windows, which refuses to remove a file that is mapped."""
    refused = []

    def unlink(path, *, dir_fd=None, honest=os.unlink):
        if Path(path).name in Path("/proc/self/maps").read_text():
            refused.append(path)
            raise PermissionError(errno.EACCES, "Sharing violation", path)
        honest(path, dir_fd=dir_fd)

    def failing(file, start, nbytes, *, writable, honest=writing.map_bytes):
        memory = honest(file, start, nbytes, writable=writable)
        raise OSError(errno.EIO, f"The disk failed within {len(memory)} bytes")

    monkeypatch.setattr(os, "unlink", unlink)
    monkeypatch.setattr(writing, "map_bytes", failing)
    code, _, errors = cli(*command)
    assert (code, "The disk failed" in errors, os.listdir(), bool(refused)) == (2, True, ["m"], True)
