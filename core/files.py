"""File input and output: `InputError`, atomic writes, and text, JSON and CSV readers for user-supplied files."""

import csv
import hashlib
import io
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO

MAX_TABLE_BYTES = 256 << 20  # VGGSound's full list is 8 MB
SEPARATORS = ",;\t|"
SEPARATOR_SAMPLE_LENGTH = 20_000  # characters from which the separator of a headerless list is detected
MAX_HEADER_ROW = 20  # non-empty rows that are searched for the header, since a title or notes may precede it
FORMULA_PREFIX = "[=+@\t\r-]"  # a spreadsheet evaluates a cell that starts with one of these characters

Table = list[tuple[int, dict[str, str]]]  # (line number, cells by column name) for each row


class InputError(Exception):
    """An error that the user can fix. The message is one line that names the file, the cause and the fix."""


class MissingDependencyError(ImportError):
    """An optional package is not installed. The message names it and the pip command."""


def get_default_cache_directory() -> Path:
    """Return $SCAV_CACHE, else SCAV's directory under $XDG_CACHE_HOME or ~/.cache."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SCAV_CACHE") or user_cache_directory / "scav")


def require_file(path: Path) -> os.stat_result:
    """Return the status of `path`, or raise `InputError` unless it is a non-empty regular file.

    This makes one system call, because a run starts by checking every clip and network file systems are slow.
    """
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise InputError(f"{path}: no such file") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path}: is not a file")
    if not status.st_size:
        raise InputError(f"{path}: the file is empty")
    return status


@contextmanager
def open_binary_file(path: Path) -> Iterator[BinaryIO]:
    """Yield the non-empty regular file `path`, open for reading, or raise `InputError` with the cause."""
    require_file(path)
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from error
    with file:
        yield file


def require_replaceable(path: Path) -> None:
    """Raise `InputError` if `path` is a directory or a special file, such as a device or a pipe."""
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path}: cannot be written, because it is {'a directory' if path.is_dir() else 'a special file'}"
        )


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return the path of a hidden file for `path`, in the same directory and ending in `suffix`.

    The name is a hash, because the name of `path` may already have the maximum length.
    """
    name_digest = hashlib.blake2b(os.fsencode(path.name), digest_size=8).hexdigest()
    return path.with_name(f".{name_digest}{suffix}")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then sync it and rename it to `path`. A symbolic link's target is replaced."""
    require_replaceable(path)
    target_path = path.resolve() if path.is_symlink() else path
    temporary_path = get_sidecar_path(target_path, ".part")
    try:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror or error})") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def read_text(path: Path) -> str:
    """Return the content of a UTF-8 file of at most MAX_TABLE_BYTES, without its byte order mark."""
    if require_file(path).st_size > MAX_TABLE_BYTES:
        raise InputError(f"{path}: larger than the {MAX_TABLE_BYTES >> 20} MB limit for a list")
    try:
        with open_binary_file(path) as file, io.TextIOWrapper(file, "utf-8-sig") as reader:
            text = reader.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as CSV UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path}: contains null bytes, so it is not UTF-8 text")
    return text


def read_json(path: Path) -> Any:
    """Return the parsed content of a JSON file."""
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as indented JSON, atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        json.dump(value, file, indent=1)


def _parse_rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for each non-empty row of `text`, without trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [re.sub(f"^'(?={FORMULA_PREFIX})", "", cell.strip()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            # Skip Excel's separator declaration and Markdown code fences.
            if cells and not cells[0].startswith(("sep=", "```")):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Return (line number, cells) for each row of a list that has no header."""
    text = read_text(path)
    lines = [line for line in text[:SEPARATOR_SAMPLE_LENGTH].splitlines() if line.strip()]
    # Count only the first separator of each line: class names such as "female speech, woman speaking" contain commas.
    first_separators = [match[0] for line in lines if (match := re.search(f"[{SEPARATORS}]", line))]
    separator = max(SEPARATORS, key=first_separators.count)
    return list(_parse_rows(path, text, separator))


def normalise_column_name(cell: str) -> str:
    """Return a header cell in snake case: `# Start seconds` becomes `start_seconds`."""
    return re.sub(r"[\s-]+", "_", cell.lower().lstrip("# "))


def read_table(path: Path, is_header: Callable[[set[str]], object]) -> Table | None:
    """Return the rows below the first row whose column names satisfy `is_header`, or None if no row does."""
    text = read_text(path)
    for separator in SEPARATORS:
        rows = _parse_rows(path, text, separator)
        for _, header_cells in islice(rows, MAX_HEADER_ROW):
            column_names = [normalise_column_name(cell) for cell in header_cells]
            if not is_header(set(column_names)):
                continue
            if duplicates := [name for name in column_names if name and column_names.count(name) > 1]:
                raise InputError(f"{path}: the header names '{duplicates[0]}' twice")
            table = []
            for line_number, cells in rows:
                if len(cells) > len(column_names):
                    raise InputError(
                        f"{path}, line {line_number}: more cells than the header; quote those with {separator!r}"
                    )
                if cells != header_cells:  # concatenated files repeat their header
                    table.append((line_number, dict(zip_longest(column_names, cells, fillvalue=""))))
            return table
    return None


def _escape_formula(cell: object) -> object:
    """Return `cell` with a leading quote if a spreadsheet would evaluate it. `_parse_rows` removes that quote."""
    return re.sub(f"^(?={FORMULA_PREFIX})", "'", cell) if isinstance(cell, str) else cell


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows` to `path` atomically, escaping text that a spreadsheet would evaluate as a formula."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        csv.writer(file).writerows(map(_escape_formula, row) for row in rows)
