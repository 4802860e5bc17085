"""Small models on disk, written and read by their formats' own libraries."""

import json
from pathlib import Path

import gguf
import safetensors.torch
import torch


def save(folder, tensors, config, shards=2):
    """The tensors go to the shards by turns, so a weight and its scales are parted."""
    (folder := Path(folder)).mkdir()
    names = [
        f"model-{k + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors" for k in range(shards)
    ]
    homes = {name: names[k % shards] for k, name in enumerate(tensors)}
    for file in names:
        own = {name: torch.as_tensor(each).contiguous() for name, each in tensors.items() if homes[name] == file}
        safetensors.torch.save_file(own, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {"total_size": 0, "total_parameters": 7}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    """Its tensors and its config, once the index is seen to be true."""
    tensors, homes = {}, {}
    for file in Path(folder).glob("*.safetensors"):
        tensors |= (own := safetensors.torch.load_file(file))
        homes |= dict.fromkeys(own, file.name)
    if (path := Path(folder) / "model.safetensors.index.json").exists():
        index = json.loads(path.read_text())
        assert index["weight_map"] == homes
        assert index["metadata"]["total_size"] == sum(each.nbytes for each in tensors.values())
    return tensors, json.loads((Path(folder) / "config.json").read_text())


def write_gguf(path, tensors, **types):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("tokens", ["a", "b"])
    for name, array in tensors.items():
        writer.add_tensor(name, array, raw_dtype=types.get(name) and gguf.GGMLQuantizationType[types[name]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
