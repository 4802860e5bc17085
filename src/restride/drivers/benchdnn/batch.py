"""A command line as a list of words, with every `--batch` file in its place."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from restride.errors import FileError, LayoutError
from restride.support.texts import escaped, text_of

MOST_WORDS, MOST_CHARACTERS = 500_000, 32 << 20  # in all: a file counts each time that it is included
MOST_DEPTH, MOST_NAMES = 64, 1000  # of batch files
MOST_BYTES, LONGEST_WORD = 16 << 20, 1 << 16
_LINE_END = re.compile("\r\n?|[\v\f\x1c-\x1e\x85\u2028\u2029]")  # those of `str.splitlines`, but for "\n"


class Word(NamedTuple):
    text: str
    where: str  # file:line, or the argument's position

    def fault(self, message: str) -> LayoutError:
        return LayoutError(f"{self.where}: {message}")


class _Inclusion(NamedTuple):
    """What a file came to, so that including it again costs one copy, however many files it includes in turn."""

    span: slice  # of all the words so far
    characters: int
    depth: int


def words_of(arguments: Sequence[str]) -> list[Word]:
    words, characters = list[Word](), 0
    folders, places, included = dict[Path, None](), dict[str, Path](), dict[Path, _Inclusion]()

    def take(word: Word, open_files: tuple[Path, ...]) -> int:
        """Gives how deep the files under this word nest."""
        words.append(word)
        depth = include(word, open_files) if word.text.startswith("--batch=") else 0
        if len(words) > MOST_WORDS:
            raise word.fault(f"The batch files come to over {MOST_WORDS} words. Run them in parts.")
        return depth

    def count(more: int, word: Word) -> None:
        nonlocal characters
        if (characters := characters + more) > MOST_CHARACTERS:
            raise word.fault(f"The batch files come to over {MOST_CHARACTERS} characters. Run them in parts.")

    def include(word: Word, open_files: tuple[Path, ...]) -> int:
        if (path := places.get(word.text)) is None:
            if len(places) == MOST_NAMES:
                raise word.fault(f"Over {MOST_NAMES} batch files are named. Run them in parts.")
            path = places[word.text] = _found(word, list(folders))
            folders[path.parent] = None
        known = included.get(path)
        if len(open_files) + (known.depth if known else 1) > MOST_DEPTH or (not known and path in open_files):
            chain = escaped(" > ".join(each.name for each in (*open_files, path)))
            raise word.fault(f"The batch file includes itself, or nests over {MOST_DEPTH} deep: {chain}.")
        if known:
            count(known.characters, word)
            words.extend(words[known.span])
            return known.depth
        start, before, text = len(words), characters, _text(path, word)
        count(len(text), word)
        depth = 1 + max((take(each, (*open_files, path)) for each in _split(text, escaped(str(path)))), default=0)
        included[path] = _Inclusion(slice(start, len(words)), characters - before, depth)
        return depth

    for at, text in enumerate(arguments, 1):
        if text.strip():
            take(_bounded(Word(text, f"argument {at}")), ())
    return [word for word in words if not word.text.startswith("--batch=")]


def _found(word: Word, folders: Sequence[Path]) -> Path:
    name = word.text.removeprefix("--batch=")
    for path in (os.path.expanduser(name), *[os.path.join(folder, name) for folder in folders]):
        if os.path.isfile(path):  # which, unlike Path's, is False for a name that the system refuses
            return Path(path).resolve()
    looked = escaped(", ".join(["the current folder", *map(str, folders)]))
    raise word.fault(f"There is no batch file {name!r} in {looked}. Give its path.")


def _text(path: Path, asked_by: Word) -> str:
    try:
        return text_of(path, MOST_BYTES, errors="replace")
    except FileError as error:
        raise asked_by.fault(escaped(str(error))) from None


def _bounded(word: Word) -> Word:
    if len(word.text) > LONGEST_WORD:
        raise word.fault(f"A word has over {LONGEST_WORD} characters. If it is a list, run it in parts.")
    return word


def _split(text: str, file: str) -> Iterator[Word]:
    """A word that starts with `#` ends its line. A `\\` at the end of a word, or alone, glues the next word on.

    Control characters are escaped here, so that no later message or result line can pass them to a terminal.
    """
    word, where, line, seen, glued = io.StringIO(), "", 1, 0, False
    text = _LINE_END.sub("\n", text)
    for found in re.finditer(r"#.*|(\S+)", text):
        if not (piece := found[1]):
            continue
        if piece != "\\" and not (where and glued):
            if where:
                yield _bounded(Word(escaped(word.getvalue()), where))
            line, seen = line + text.count("\n", seen, found.start()), found.start()
            word, where = io.StringIO(), f"{file}:{line}"
        if word.write(piece.removesuffix("\\")) and word.tell() > LONGEST_WORD:
            break
        glued = piece.endswith("\\")
    if where:
        yield _bounded(Word(escaped(word.getvalue()[: LONGEST_WORD + 1]), where))
