"""A table in a file as a list of dicts. Text formats give text: `NA` and `01` stay as written."""

import csv
import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pandas as pd

FORMATS = (".csv", ".tsv", ".jsonl", ".json", ".parquet")


def read_table(path: Path) -> list[dict[str, Any]]:
    """Read UTF-8 CSV, TSV, JSON Lines or JSON, gzipped or not, or Parquet."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.is_file():
        raise ValueError(f"There is no file {str(path)!r}. Text given as rows is read as a path.")
    if suffix not in FORMATS:
        raise ValueError(f"Cannot read {path}: its name must end in one of {', '.join(FORMATS)}.")
    try:
        if suffix == ".parquet":
            return pd.read_parquet(path).to_dict("records")
        with open_text(path) as file:
            if suffix in (".csv", ".tsv"):
                return list(_delimited(file, "," if suffix == ".csv" else "\t"))
            rows = json.load(file) if suffix == ".json" else list(_json_lines(file))
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise ValueError(f"Cannot read {path}: each row must be a JSON object.")
    return rows


def open_text(path: Path) -> IO[str]:
    """Open UTF-8 text, with or without a byte-order mark or gzip."""
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig", newline="")
    return path.open(encoding="utf-8-sig", newline="")


def _delimited(file: IO[str], delimiter: str) -> Iterator[dict[str, str]]:
    reader = csv.reader(file, delimiter=delimiter, strict=True)
    try:
        header = next(reader, [])
        if len(set(header)) < len(header):
            raise ValueError(f"the header {header} names a column twice")
        for cells in filter(None, reader):
            if len(cells) != len(header):
                raise ValueError(
                    f"line {reader.line_num} has {len(cells)} cells, and the header {len(header)}"
                )
            yield dict(zip(header, cells, strict=True))
    except csv.Error as error:
        raise ValueError(
            f"{error} at line {reader.line_num}. A cell that holds quotation marks must be quoted "
            "as a whole, with its own marks doubled; JSON Lines has no such rule."
        ) from error


def _json_lines(file: IO[str]) -> Iterator[Any]:
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                yield json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg})") from error
