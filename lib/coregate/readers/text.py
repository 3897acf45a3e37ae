"""A file's bytes, gzipped or not, and its text in whichever encoding it was saved."""

import gzip
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import chardet

from coregate.readers import limits

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Windows' own encodings. Its other Latin ones cannot be told from the Western one, cp1252.
_WINDOWS = ("cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "cp949", "big5")
_CHUNK = 1 << 16


class EncodingGuessWarning(UserWarning):
    """A file is not Unicode, so its encoding had to be guessed."""


def open_bytes(path: Path) -> IO[bytes]:
    """Open `path`, through gzip if its content is gzipped, whatever its name says."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if gzipped else path.open("rb")


def chunks(path: Path) -> Iterator[bytes]:
    """The file's content, in pieces that end at a line's end where one is near."""
    limits.check_size(path.stat().st_size)
    with open_bytes(path) as file:
        while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
            limits.check_size(file.tell())
            yield chunk


def find_encoding(path: Path, given: str | None) -> str:
    """`given`, or else the encoding of the file's first lines that are not plain ASCII.

    The file is read to its end, so that one over the size limit is refused before any row.
    """
    telling = b""
    for chunk in chunks(path):
        if len(telling) < _CHUNK and b"\0" in chunk:  # UTF-16, or no text
            telling += chunk
        elif len(telling) < _CHUNK and not chunk.isascii():
            telling += b"".join(line for line in chunk.splitlines(True) if not line.isascii())
    if given or not telling:
        return given or "utf-8"
    other_script = re.search(rb"[\x80-\xff]{4}", telling)  # whole words, and not just accents
    likely = (*_UNICODE, *(_WINDOWS if other_script else ["cp1252"]))
    found = chardet.detect(telling, include_encodings=likely)["encoding"]
    if found is None:
        raise ValueError("it is not text; check that its name ends as its format does")
    if not found.lower().startswith("utf"):
        warnings.warn(
            f"{path} is not Unicode, and is read as {found}. If its letters look wrong, save it as "
            "UTF-8, or name its encoding.",
            EncodingGuessWarning,
            stacklevel=2,
        )
    return found


def lines(path: Path, encoding: str, *, limited: bool = True) -> Iterator[str]:
    """The file's lines without byte-order marks, each ending in a plain line feed."""
    most = limits.MAX_FIELD_CHARACTERS + 1 if limited else -1
    with io.TextIOWrapper(open_bytes(path), encoding) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(most), ""), 1):
                if limited:
                    limits.check_length(len(line), f"line {number}")
                yield line.removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            around = error.object[max(0, error.start - 20) : error.end + 20]
            raise ValueError(
                f"it is not {encoding} throughout, at {around!r}; save it as UTF-8, or name its "
                "encoding"
            ) from error


def open_text(path: Path) -> IO[str]:
    """Open a benchmark's UTF-8 text, with its line ends as they are."""
    return io.TextIOWrapper(open_bytes(path), "utf-8-sig", newline="")
