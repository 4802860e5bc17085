"""Reading files changes no state of the process, and takes time and descriptors in proportion to the work."""

import os
import resource
import warnings
import zipfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import restride as rs

from support import models

W = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["m.npz", "m.safetensors", "m.gguf", "m.pt"])
def test_loading_leaves_the_warning_filters_alone(name):
    np.savez("m.npz", w=W)
    rs.save("m.safetensors", {"w": W})
    models.write_gguf("m.gguf", {"w": W})
    torch.save({"w": torch.from_numpy(W)}, "m.pt")
    rs.load(name)  # A library may set filters when it is imported.
    with mock.patch.object(warnings, "catch_warnings", side_effect=AssertionError):
        assert np.array_equal(rs.load(name)["w"].unpack(), W)


@pytest.mark.parametrize("callers", [[], [Namespace, np.dtype], [(Namespace, "argparse.Namespace")]])
def test_loading_from_threads_leaves_torchs_safe_globals_alone(callers):
    torch.save({"w": torch.from_numpy(W), "args": Namespace(rate=np.float32(1))}, "m.pt")
    with torch.serialization.safe_globals(callers), ThreadPoolExecutor(4) as pool:
        before = set(torch.serialization.get_safe_globals())
        assert all(np.array_equal(each["w"].unpack(), W) for each in pool.map(rs.load, ["m.pt"] * 40))
        assert set(torch.serialization.get_safe_globals()) == before


def test_the_directory_of_an_npz_is_parsed_once():
    np.savez("m.npz", *np.arange(50))
    descriptors = len(os.listdir("/dev/fd"))
    with mock.patch.object(zipfile, "ZipFile", side_effect=zipfile.ZipFile) as opening:
        assert [each.unpack().item() for each in rs.load("m.npz").values()] == list(range(50))
    assert (opening.call_count, len(os.listdir("/dev/fd"))) == (1, descriptors)


def test_a_model_may_have_more_shards_than_the_process_has_descriptors(cli):
    weights = {f"model.layers.{k}.mlp.up_proj.weight": W for k in range(60)}
    models.save("m", weights, {"model_type": "llama"}, shards=60)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        for command in (
            "quantize m -o q --scheme FP8_DYNAMIC",
            "dequantize q -o d --dtype f32",
            "dequantize q -o one.safetensors",
            "convert m -o p --pack *=aB5b",
            "check p",
            "diff p m",
            "diff d m --atol 0.2",
        ):
            assert cli(*command.split())[::2] == (0, ""), command
        assert rs.load("m").keys() == weights.keys()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
