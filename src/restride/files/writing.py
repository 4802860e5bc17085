"""Converting tensors straight into a file, a piece at a time."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from restride.errors import LayoutError
from restride.files.containers import SUFFIXES, npy, raw, safetensors
from restride.files.entry import LONE_NAME, Note, TensorEntry
from restride.files.memory_maps import mapped, release, reserve
from restride.files.quantized import flattened
from restride.files.reading import MappedTensor, bytes_of
from restride.files.truncation import check_intact
from restride.layout import Layout
from restride.layout.pieces import pieces
from restride.ops.pieces import check_options, options_for_piece
from restride.ops.reorder import reorder
from restride.quantized import Quantized
from restride.runtime.operands import check_on_host, operand
from restride.runtime.scalars import padding_bits
from restride.support.atomic import Companions, replacing
from restride.tensor import Tensor

PIECE_BYTES = 32 << 20

# Names that promise something other than raw bytes.
_NOT_RAW = {".csv", ".tsv", ".txt", ".json", ".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".mat", ".hdf5"}
_NOT_RAW |= {
    ".gz",
    ".bz2",
    ".xz",
    ".zst",
    ".zip",
    ".tar",
    ".safetensor",
    ".np",
    ".numpy",
    *SUFFIXES - {".npy", ".safetensors"},
}

Progress = Callable[[int, int], None]  # told the bytes done, and those in all


@dataclass(frozen=True)
class Job:
    """One tensor of a file that is to be written. Its source is opened only when its turn comes."""

    open: Callable[[], MappedTensor]
    layout: Layout
    options: Mapping[str, Any] = field(default_factory=dict)  # of `reorder`
    with_padding: bool = False  # the source has this very layout, and its padding is kept
    axes: str | None = None

    @property
    def note(self) -> Note:
        bits = padding_bits(self.options.get("fill"), self.layout)
        return Note(self.layout, self.axes, hex(bits) if self.layout.is_padded and bits != self.layout._fill else None)

    def check(self, source: Layout) -> Job:
        check_options(source, self.layout, self.options)
        return self


class Batch(NamedTuple):
    """Some tensors of a checkpoint that are made together. `run` is given them by name, as they lie in the file."""

    layouts: Mapping[str, Layout]
    run: Callable[[Mapping[str, Tensor]], None]


Work = Job | TensorEntry | Batch


def layout_for(name: str, work: Work) -> Layout | TensorEntry:
    return work.layouts[name] if isinstance(work, Batch) else work.layout if isinstance(work, Job) else work


def write(
    path: Path,
    jobs: Job | Mapping[str, Work],
    *,
    overwrite: bool,
    sources: Sequence[Path] = (),
    metadata: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> None:
    """Write one tensor or a checkpoint, which is no more readable than `sources`. An `Entry` is copied unchanged."""
    if path.suffix.lower() in _NOT_RAW or str(path) == "-":
        raise LayoutError(
            f"{path} would get raw bytes, which is not what that name means. Write a .npy, a .safetensors or a .bin."
        )
    kind, named = path.suffix.lower(), {LONE_NAME: jobs} if isinstance(jobs, Job) else jobs
    sizes = {name: layout_for(name, job).nbytes for name, job in named.items()}
    notes = {
        name: Note(job.layouts[name]) if isinstance(job, Batch) else job.note if isinstance(job, Job) else job
        for name, job in named.items()
    }
    header = b""
    starts = {LONE_NAME: 0}
    companions: Companions = {}
    if kind == ".safetensors":
        header, starts = safetensors.header(notes, metadata, lone=isinstance(jobs, Job))
    elif not isinstance(jobs, Job):
        raise LayoutError(f"{path} can hold only one tensor. For several, or a Quantized, write a .safetensors file.")
    elif kind == ".npy":
        header = npy.header(jobs.note)
    else:
        companions = {raw.note_path(path): functools.partial(raw.sidecar, jobs.note)}
    total, done = sum(sizes.values()), 0

    def advance(nbytes: int, share: float) -> None:
        if progress:
            progress(done + int(share * nbytes), total)

    with replacing(path, overwrite=overwrite, sources=sources, companions=companions) as file:
        file.write(header)
        reserve(file, len(header) + total)
        for name, job in named.items():
            if not isinstance(job, Batch):
                _run(job, file, len(header) + starts[name], functools.partial(advance, sizes[name]))
                done += sizes[name]
            elif name == next(iter(job.layouts)):
                memory = {
                    each: mapped(file, len(header) + starts[each], sizes[each], writable=True) for each in job.layouts
                }
                job.run({each: Tensor(memory.pop(each), layout) for each, layout in job.layouts.items()})
                check_intact()
                done += sum(map(sizes.__getitem__, job.layouts))
                advance(0, 1)


def _run(job: Job | TensorEntry, file: IO[bytes], start: int, advance: Callable[[float], None]) -> None:
    if isinstance(job, TensorEntry):
        memory, flat = bytes_of(job), Layout(job.nbytes, dtype="u8")
        job = Job(lambda: MappedTensor(Tensor(memory, flat), memory), flat)
    (src, src_memory), dst_memory = job.open(), mapped(file, start, job.layout.nbytes, writable=True)
    dst = Tensor(dst_memory, job.layout)
    if job.with_padding:
        src, dst = _with_padding(src), _with_padding(dst)
    most = PIECE_BYTES // max(src.dtype.itemsize, dst.dtype.itemsize)
    cuts = pieces([dst.layout, src.layout], most, job.options.get("group_shape"))
    for done, piece in enumerate(cuts, 1):
        reorder(src[piece], out=dst[piece], **options_for_piece(job.options, piece, dst.shape))
        check_intact()
        release(src_memory)
        release(dst_memory)
        advance(done / len(cuts))


def _with_padding(tensor: Tensor) -> Tensor:
    """The same memory, with the padding taken for elements."""
    layout = tensor.layout
    if not layout.is_padded:
        return tensor
    whole = Layout(layout.padded_shape, blocks=layout.written_blocks, offset=layout.offset, dtype=layout.dtype)
    return Tensor(tensor._memory, whole, exact=False)


def save(
    path: str | os.PathLike[str], tensor: Any, *, overwrite: bool = True, metadata: Mapping[str, str] | None = None
) -> None:
    """Write a `Tensor` as it lies, with a note of its layout, or an array in row-major order.

    The name picks the format: `.npy`, `.safetensors`, or else raw with the note in `NAME.restride.json`. A dict of
    tensors makes a checkpoint, and it needs a `.safetensors`, as do a `Quantized` and `metadata`, which are notes of
    your own from text to text. The file is replaced only once all of it is written.

    A slice keeps its strides, with zeros in its holes. To leave them out, save `restride.reorder(t)`.
    """
    if metadata is not None:
        safetensors.check_metadata(metadata)
        if Path(path).suffix.lower() != ".safetensors":
            raise LayoutError(f"{path} has no place for metadata=. Write a .safetensors file.")
    jobs: Job | dict[str, Job]
    if isinstance(tensor, Mapping | Quantized):
        lone = isinstance(tensor, Quantized)
        tensors, note = flattened(tensor if isinstance(tensor, Mapping) else {LONE_NAME: tensor}, lone=lone)
        jobs, metadata = {name: _kept(each) for name, each in tensors.items()}, {**(metadata or {}), **note}
    else:
        jobs = _kept(tensor)
    write(Path(path), jobs, overwrite=overwrite, metadata=dict(metadata) if metadata else None)


def _kept(x: Any) -> Job:
    check_on_host(x)
    if isinstance(x, Tensor) and not x.layout.is_overlapping:
        at_zero = Layout.parse(str(x.layout).partition("@")[0])
        return Job(lambda: MappedTensor(x[...]), at_zero, with_padding=True)
    layout = operand(x).layout
    plain = Layout(layout.shape, dtype=layout.dtype.stored_as_bits)
    return Job(lambda: MappedTensor(x if isinstance(x, Tensor) else reorder(x)), plain)
