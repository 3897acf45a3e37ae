"""A file's bytes, gzipped or not, and its text in whichever encoding it was saved."""

import gzip
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import chardet

from coregate.readers import limits

# Unicode, and the code pages that Windows saves in. Fewer candidates make a better guess.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("cp932", "gb18030", "cp949", "big5"),
)
_CHUNK = 1 << 16


class EncodingGuessWarning(UserWarning):
    """A file is not Unicode, so its encoding had to be guessed."""


def open_bytes(path: Path) -> IO[bytes]:
    """Open `path`, through gzip if its content is gzipped, whatever its name says."""
    with path.open("rb") as file:
        gzipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if gzipped else path.open("rb")


def chunks(path: Path) -> Iterator[bytes]:
    """The file's content in pieces, up to the limit on its size, however well it is packed."""
    limits.check_size(path.stat().st_size)
    with open_bytes(path) as file:
        while chunk := file.read(_CHUNK):
            limits.check_size(file.tell())
            yield chunk


def find_encoding(path: Path) -> str:
    """chardet's verdict on as much of the file as it reads. Anything but Unicode is a guess."""
    with open_bytes(path) as file:
        beginning = file.read(chardet.DEFAULT_MAX_BYTES)
    found = chardet.detect(beginning, include_encodings=_ENCODINGS, no_match_encoding="cp1252")[
        "encoding"
    ]
    if found == "ascii":
        return "utf-8"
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
