"""Writing a model anew, shard for shard, so that its folder appears whole or not at all."""

from __future__ import annotations

import errno
import functools
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from restride.checkpoints.model import Model
from restride.errors import LayoutError
from restride.files.containers import SUFFIXES
from restride.files.containers.shards import INDEX_SUFFIX
from restride.files.describing import Description, layout_of
from restride.files.entry import TensorEntry
from restride.files.reading import map_tensor
from restride.files.writing import Batch, Job, Progress, Work, layout_for, write
from restride.layout import Layout
from restride.support.atomic import check_free, check_free_folder, copy_permissions, replacing, replacing_folder

_SUFFIX = ".safetensors"


@dataclass
class Rewriting:
    """All that is to be done to a model. It is made, and so checked, before anything is written."""

    model: Model
    shards: dict[Path, dict[str, Work]] = field(default_factory=dict)  # by the file that each comes from
    settings: dict[str, Mapping[str, Any] | None] = field(default_factory=dict)  # JSON files; None drops one
    changed: list[str] = field(default_factory=list)  # the weights
    converted: list[str] = field(default_factory=list)  # other tensors, whose type changes
    left: dict[str, str] = field(default_factory=dict)  # the rest, each with the reason
    dropped: list[str] = field(default_factory=list)
    snr: dict[str, float] = field(default_factory=dict)  # of weights, in dB, once they are written
    folder_refusal: str | None = None  # why a folder of these tensors would be no model, if so
    _taken: set[str] = field(default_factory=set, init=False)  # the names of the tensors in all the shards

    def add(self, home: TensorEntry, name: str, work: Work) -> None:
        names = work.layouts if isinstance(work, Batch) else [name]
        if taken := [each for each in names if each in self._taken]:
            raise LayoutError(f"{self.model.path} already has a tensor {taken[0]!r}, which {home} would become too.")
        self._taken.update(names)
        self.shards.setdefault(home.path, {}).update(dict.fromkeys(names, work))

    def keep(self, entry: TensorEntry, reason: str) -> None:
        """With its values and type as they are."""
        self.left[entry.name] = reason
        if entry.path.suffix.lower() == _SUFFIX:
            return self.add(entry, entry.name, entry)
        own = layout_of(entry, Description())
        job = Job(functools.partial(map_tensor, entry), Layout(own.shape, dtype=own.dtype))
        return self.add(entry, entry.name, job)

    @property
    def nbytes(self) -> int:
        return sum(layout_for(name, work).nbytes for shard in self.shards.values() for name, work in shard.items())

    def other_files(self, out: Path) -> tuple[list[Path], list[Path]]:
        """Those that come along to `out`, and those that do not."""
        folder = self.model.folder
        copied, left = self.model.other_files([out, *[folder / name for name in self.settings if folder]])
        return ([], copied + left) if _is_one_file(out) else (copied, left)

    def check(self, out: Path, *, overwrite: bool) -> None:
        """Raise unless `out` can be written without harm to the source."""
        model = self.model
        real = out.resolve()
        copied, _ = self.other_files(out)
        others = [model.folder / path for path in copied if model.folder]
        is_a_part = model.folder and real.is_dir() and real.is_relative_to(model.folder.resolve())
        if any(path.resolve().is_relative_to(real) for path in (model.path, *model.contents.shards, *others)):
            raise LayoutError(f"Writing {out} would destroy {model.path}, which is the source. Write elsewhere.")
        if is_a_part:
            raise LayoutError(f"{out} is in the source's folder, and is never replaced. Write elsewhere, or remove it.")
        if out.suffix.lower() in SUFFIXES and not _is_one_file(out):
            raise LayoutError(f"{out} would be a folder of {_SUFFIX} files, which its name belies. Give another name.")
        if self.folder_refusal and not _is_one_file(out):
            raise LayoutError(
                f"{out} would be no model that transformers loads: {self.folder_refusal}. For the tensors alone, "
                f"write one file with -o NAME{_SUFFIX}."
            )
        (check_free if _is_one_file(out) else check_free_folder)(out, overwrite=overwrite)
        needed = self.nbytes + sum(path.stat().st_size for path in others)
        if (free := shutil.disk_usage(real.parent).free) < needed:
            raise OSError(errno.ENOSPC, f"It needs {needed} bytes, and the disk has {free} free", str(out))

    def write(self, out: Path, *, overwrite: bool, progress: Progress) -> None:
        """A folder, or if `out` is named so, one `.safetensors` with all the tensors. Call `check` first."""
        if _is_one_file(out):
            everything = {name: work for shard in self.shards.values() for name, work in shard.items()}
            sources = [self.model.path, *self.model.contents.shards]
            metadata = {"format": "pt"}
            for contents in self.model.contents.shards.values():
                metadata |= contents.metadata or {}
            return write(out, everything, overwrite=overwrite, sources=sources, metadata=metadata, progress=progress)
        names, done, total = self._names(), 0, self.nbytes
        copied, _ = self.other_files(out)
        home = self.model.folder or self.model.path
        with replacing_folder(out, overwrite=overwrite, sources=[home]) as folder:
            for path in copied:
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(home / path, folder / path)
                for each in (path, *path.parents[:-1]):
                    copy_permissions(home / each, folder / each, replaced=out / each)
            for name, settings in (self.settings | self._index(names)).items():
                if settings is not None:
                    with replacing(folder / name, overwrite=True, sources=[home / name, out / name]) as file:
                        file.write(f"{json.dumps(settings, indent=2)}\n".encode())
            for source, shard in self.shards.items():
                metadata = {"format": "pt", **(self.model.contents.shards[source].metadata or {})}
                advance = functools.partial(lambda before, more, _: progress(before + more, total), done)
                sources = [source, out / names[source]]
                write(
                    folder / names[source], shard, overwrite=False, sources=sources, metadata=metadata, progress=advance
                )
                done += sum(layout_for(name, work).nbytes for name, work in shard.items())
        return None

    def _names(self) -> dict[Path, str]:
        """Shards keep their names, unless they were of another format."""
        if all(path.suffix.lower() == _SUFFIX for path in self.shards):
            return {path: path.name for path in self.shards}
        count = len(self.shards)
        return {
            path: f"model{f'-{k:05}-of-{count:05}' * (count > 1)}{_SUFFIX}" for k, path in enumerate(self.shards, 1)
        }

    def _index(self, names: Mapping[Path, str]) -> dict[str, Mapping[str, Any] | None]:
        if not (index := self.model.contents.index_path):
            return {}
        known = (self.model.settings(index.name) or {}).get("metadata")
        metadata = (known if isinstance(known, dict) else {}) | {"total_size": self.nbytes}
        homes = {name: names[path] for path, shard in self.shards.items() for name in shard}
        name = index.name if index.name.endswith(_SUFFIX + INDEX_SUFFIX) else f"model{_SUFFIX}{INDEX_SUFFIX}"
        return {name: {"metadata": metadata, "weight_map": dict(sorted(homes.items()))}}


def _is_one_file(out: Path) -> bool:
    return out.suffix.lower() == _SUFFIX
