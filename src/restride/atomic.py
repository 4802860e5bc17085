"""Writing a user's files so that a failure, or Ctrl-C, loses nothing."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from restride.errors import LayoutError, Option


def check_free(path: Path, *, overwrite: bool) -> None:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise LayoutError(f"{path} leads through a loop of links. Remove the link, or write elsewhere.") from None
    if path.exists() and not path.is_file():
        raise LayoutError(f"{path} is not an ordinary file. Give the name of a file to write.")
    if path.exists() and not overwrite:
        raise LayoutError(f"{path} already exists. Pass ", Option("overwrite=True"), " to replace it.")
    if not path.parent.is_dir():
        raise LayoutError(f"The folder {path.parent} does not exist. Make it first.")


@contextlib.contextmanager
def replacing(path: Path, *, overwrite: bool, companions: Mapping[Path, bytes] | None = None) -> Iterator[IO[bytes]]:
    """A new file beside `path`, which takes its place only if the block ends well.

    `companions` are small files that describe it, and so change together with it.
    """
    contents = {path: b"", **(companions or {})}
    for each in contents:
        check_free(each, overwrite=overwrite or each != path)
    targets = [each.resolve() for each in contents]  # write through a link, not over it
    first, *others = temporaries = [*map(_beside, targets)]
    complete = False
    try:
        for temporary, content in zip(temporaries, contents.values(), strict=True):
            with open(temporary, "xb") as file:
                file.write(content)
        with open(first, "r+b") as output:
            yield output
        for temporary, target in zip(temporaries, targets, strict=True):
            if target.exists():
                os.chmod(temporary, target.stat().st_mode)
        complete = True
        os.replace(first, targets[0])
    except OSError as error:
        if error.filename is None or str(error.filename) in map(str, temporaries):  # the user has never heard of those
            error.filename = str(path)
        raise
    finally:
        if complete and not first.exists():
            for temporary, target in zip(others, targets[1:], strict=True):
                os.replace(temporary, target)
        for temporary in temporaries:
            temporary.unlink(missing_ok=True)


def check_free_folder(path: Path, *, overwrite: bool) -> None:
    if not path.is_dir():
        if path.is_file():
            raise LayoutError(f"{path} is a file, and a model needs a folder. Write elsewhere, or remove it.")
        return check_free(path, overwrite=overwrite)
    if not overwrite:
        raise LayoutError(f"{path} already exists. Pass ", Option("overwrite=True"), " to replace it and all in it.")
    if any(each.resolve().is_relative_to(path.resolve()) for each in (Path.cwd(), Path(os.path.expanduser("~")))):
        raise LayoutError(f"{path} holds your home or the current folder, and is not replaced. Name a new folder.")
    return None


@contextlib.contextmanager
def replacing_folder(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """The same for a folder. An old one is moved aside, and deleted only once the new one is in its place."""
    check_free_folder(path, overwrite=overwrite)
    target = path.resolve()
    new, old = _beside(target), _beside(target)
    try:
        new.mkdir()
        yield new
        check_free_folder(path, overwrite=overwrite)  # which may have been made meanwhile
        if target.exists():
            target.rename(old)
        new.rename(target)
    except OSError as error:
        if (
            error.filename is None
            or new in Path(error.filename2 or error.filename).parents
            or error.filename == str(new)
        ):
            error.filename = str(path)
        raise
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{os.urandom(6).hex()}.tmp")
