"""Fetching a model from the Hugging Face Hub, by its id."""

from __future__ import annotations

import importlib
import os
import re
from pathlib import Path

from restride.errors import FileError
from restride.support.texts import excerpt

_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Other saves of the weights, which would multiply the download and which restride leaves out of its output.
_OTHER_SAVES = ["*.gguf", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.tflite", "consolidated*"]
_OTHER_SAVES += ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"]


def located(model: str | os.PathLike[str]) -> Path:
    """Return the path of a model, which is fetched first if it is a Hub id.

    `OWNER/NAME` is an id only if there is no folder called `OWNER`, so a mistyped local path is sent nowhere.
    """
    path = Path(model)
    if not (isinstance(model, str) and _MODEL_ID.fullmatch(model)) or os.path.lexists(path.parent):
        return path
    try:
        hub = importlib.import_module("huggingface_hub")
    except ImportError:
        raise FileError(
            f"{model} does not exist. To fetch it from the Hugging Face Hub, run: pip install huggingface_hub"
        ) from None
    try:
        folder = Path(hub.snapshot_download(model, ignore_patterns=[*_OTHER_SAVES, "pytorch_model*"]))
        if not any(folder.glob("*.safetensors")):
            folder = Path(hub.snapshot_download(model, ignore_patterns=_OTHER_SAVES))
    except Exception as error:  # the classes depend on the HTTP library that this release of the package uses
        reason = excerpt(str(error).strip().partition("\n")[0])
        raise FileError(f"{model} is no local path, and it could not be fetched from the Hub: {reason}") from error
    if not any(path.suffix in (".safetensors", ".bin", ".pt", ".pth") for path in folder.iterdir()):
        raise FileError(
            f"{model} has no weights in safetensors or PyTorch files. For a GGUF, download the file that you want "
            "and give its path."
        )
    return folder
