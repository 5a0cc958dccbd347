"""The output directory of `infer`: which files belong to which clip, which clips are finished, and the tables.

Each clip's JSON is the only state. A failure is a JSON too, in FAILURE_DIRECTORY, so that it does not replace earlier
outputs. The tables are derived from these files. A file is deleted only if its checksum shows that it is unmodified;
any other moves to BACKUP_DIRECTORY.
"""

import json
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import click
from filelock import FileLock, Timeout

from core.files import InputError, read_json, read_table, write_atomically, write_csv, write_json
from inference.records import (
    OUTPUT_SUFFIXES,
    ClipRecord,
    compute_checksum,
    compute_input_signature,
    compute_output_checksum,
    encode_result,
    list_output_files,
    read_record,
)
from inference.summary import SEGMENT_COLUMNS, ClipSummary

MAX_FILENAME_BYTES = 255
SOURCES_TABLE = "all-sources.csv"
CLIPS_TABLE = "all-clips.csv"
TABLE_CHECKSUMS = ".scav-table-checksums"
FAILURE_DIRECTORY = ".scav-failed"
BACKUP_DIRECTORY = "scav-backup"
STAGING_PREFIX = ".scav-scratch-"


class Failure(NamedTuple):
    """The error of the latest run on `input`, an absolute path."""

    input: str
    input_signature: str | None
    model: str
    message: str


def _escape_surrogates(filename: str) -> str:
    """Return `filename` as `write_csv` writes it, with bytes that are not UTF-8 escaped."""
    return filename.encode(errors="backslashreplace").decode()


class OutputDirectory:
    """A directory that runs and ranks may share. It never overwrites `inputs`, or files that it did not write."""

    def __init__(self, path: Path, inputs: Iterable[Path] = ()) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.inputs = {os.path.realpath(file) for file in inputs}
        self.lock = FileLock(path / ".scav.lock")
        self.stem_counters = Counter[str]()  # by input stem: how many numbered stems are known to be in use
        with self.lock:
            self._delete_stale_staging_directories()
            if not (path / TABLE_CHECKSUMS).exists():
                self._migrate_failed_rows()
                write_json(path / TABLE_CHECKSUMS, {})
            self.records = self._read_records()
            entries: list[ClipRecord | Failure] = [*self.records.values(), *self._read_failures()]
        self.missing_inputs = defaultdict[str, set[str]](set)  # by signature; these may have been moved
        for entry in entries:
            if entry.input_signature and not os.path.exists(entry.input):
                self.missing_inputs[entry.input_signature].add(entry.input)

    def _delete_stale_staging_directories(self) -> None:
        for staging in self.path.glob(f"{STAGING_PREFIX}*/"):  # one that is not locked was left by a killed run
            with suppress(Timeout, OSError):
                with FileLock(staging / "lock", 0):
                    pass
                shutil.rmtree(staging)

    @contextmanager
    def create_staging_directory(self) -> Iterator[Path]:
        """Yield a locked temporary directory inside this one."""
        with ExitStack() as stack:
            with self.lock:
                name = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=self.path, ignore_cleanup_errors=True)
                )
                stack.enter_context(FileLock(Path(name, "lock")))
            yield Path(name)

    # Results

    def _read_records(self) -> dict[str, ClipRecord]:
        """Return the records by input. Of several for one input, the newest that has its heatmaps is chosen."""
        records = filter(None, (read_record(path.with_suffix("")) for path in self.path.glob("?*.json")))

        def get_priority(record: ClipRecord) -> tuple[bool, int]:
            return record.get_path(".npz").exists(), record.get_path(".json").stat().st_mtime_ns

        return {record.input: record for record in sorted(records, key=get_priority)}

    def _reload_record(self, input_path: str) -> ClipRecord | None:
        """Return the current record of `input_path`, which another process may have changed."""
        cached = self.records.get(input_path)
        record = cached and read_record(cached.stem)
        return record if record and record.input == input_path else None

    def find_finished_record(self, clip: Path, job_digest: str) -> ClipRecord | None:
        """Return the record of `clip` if it has `job_digest` and all of its files exist."""
        record = self.records.get(os.path.realpath(clip))
        if record and record.job_digest == job_digest and all(record.get_path(s).exists() for s in record.suffixes):
            return record
        return None

    def relocate_record(self, clip: Path) -> None:
        """If `clip` has no record, give it that of a missing input with the same file name and content."""
        input_path = os.path.realpath(clip)
        if input_path in self.records or not self.missing_inputs:
            return
        old_paths = self.missing_inputs.get(compute_input_signature(Path(input_path)) or "", set())
        with self.lock:
            while old_paths:
                old_path = old_paths.pop()
                self._get_failure_path(old_path).unlink(missing_ok=True)
                if record := self._reload_record(old_path):
                    json_path = record.get_path(".json")
                    content = encode_result(json.loads(json_path.read_bytes()) | {"input": input_path})
                    with write_atomically(json_path) as temporary_path:
                        temporary_path.write_bytes(content)
                        if not record.is_unmodified(".json"):
                            self._back_up_files([json_path])
                    self.records[input_path] = replace(record, input=input_path)
                    return

    def _is_available(self, stem: Path, suffixes: Iterable[str]) -> bool:
        """Return whether writing `suffixes` at `stem` overwrites nothing. A directory without masks may exist."""
        paths = (Path(f"{stem}{suffix}") for suffix in suffixes)
        return not any(path.exists() and (path.suffix != ".masks" or list_output_files(path)) for path in paths)

    def _allocate_stem(self, clip: Path) -> Path:
        """Return the stem of `clip` with the lowest number at which it is unused or has the clip's own record."""
        input_path = os.path.realpath(clip)
        while True:
            index = self.stem_counters[clip.stem] + 1
            counter = f"-{index}" if index > 1 else ""
            name = clip.stem
            while len(os.fsencode(name + counter + max(OUTPUT_SUFFIXES, key=len))) > MAX_FILENAME_BYTES:
                name = name[:-1]
            stem = self.path / (name + counter)
            self.stem_counters[clip.stem] = index
            if record := read_record(stem):  # a concurrent run may have written it since this one started
                self.records.setdefault(record.input, record)
                if record.input == input_path:
                    return stem
            is_reserved = f"{stem.name.lower()}.csv" in (SOURCES_TABLE, CLIPS_TABLE)
            if not is_reserved and self._is_available(stem, OUTPUT_SUFFIXES):
                return stem

    def _remove_outputs(self, record: ClipRecord, new_suffixes: Sequence[str]) -> None:
        """Delete the unmodified files of `record` and back up the others, except for inputs.

        A symbolic link stays if it is among `new_suffixes`, and its target is replaced. Otherwise its target stays.
        """
        modified = []
        unmodified = []
        for suffix in record.suffixes:
            path = record.get_path(suffix)
            if path.is_symlink() and suffix not in new_suffixes:
                path.unlink()
            files = [file for file in list_output_files(path) if os.path.realpath(file) not in self.inputs]
            if files and record.is_unmodified(suffix):
                unmodified += files
            else:
                modified += files
        self._back_up_files(modified)
        for file in reversed(unmodified):  # the JSON goes last, so that an interrupt leaves no file without a record
            file.resolve().unlink()
        if ".masks" in record.suffixes:
            with suppress(OSError):  # raised if it has other files
                record.get_path(".masks").rmdir()

    def publish_outputs(self, clip: Path, staging: Path, suffixes: Sequence[str]) -> ClipRecord:
        """Replace the earlier outputs of `clip` with the files `suffixes` in `staging`, and return its new record."""
        input_path = os.path.realpath(clip)
        with self.lock:
            old_record = self._reload_record(input_path)
            stem = old_record.stem if old_record else self._allocate_stem(clip)
            while True:
                if old_record := read_record(stem):
                    self._remove_outputs(old_record, suffixes)
                if self._is_available(stem, suffixes):
                    break
                stem = self._allocate_stem(clip)
            # The JSON reserves the stem. The clip counts as finished once the last of its files exists.
            for suffix in sorted(suffixes, key=lambda suffix: suffix not in (".json", ".masks")):
                path = Path(f"{stem}{suffix}")
                if suffix == ".masks":
                    path.mkdir(exist_ok=True)
                    for mask in (staging / suffix).iterdir():
                        shutil.move(mask, path / mask.name)
                else:
                    with write_atomically(path) as temporary_path:
                        shutil.move(staging / suffix, temporary_path)
            record = read_record(stem)
        assert record is not None
        self.records[input_path] = record
        return record

    def _back_up_files(self, paths: Sequence[Path]) -> None:
        """Move `paths`, or their targets if they are links, into a numbered directory where their names are free."""
        if not paths:
            return
        names = [path.relative_to(self.path) for path in paths]
        directories = (self.path / BACKUP_DIRECTORY / str(index) for index in count(1))
        directory = next(path for path in directories if not any((path / name).exists() for name in names))
        for path, name in zip(paths, names, strict=True):
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path.resolve(), directory / name)
        listed = ", ".join(dict.fromkeys(name.parts[0] for name in names))
        click.echo(f"Warning: {listed}: edited, or written by an earlier version; kept in {directory}", err=True)

    # Failures

    def _get_failure_path(self, input_path: str) -> Path:
        return self.path / FAILURE_DIRECTORY / f"{compute_checksum(_escape_surrogates(input_path).encode())}.json"

    def _write_failure(self, failure: Failure) -> None:
        write_json(self._get_failure_path(failure.input), failure._asdict())

    def _read_failures(self) -> Iterator[Failure]:
        for path in (self.path / FAILURE_DIRECTORY).glob("*.json"):
            with suppress(InputError, TypeError):  # raised for a file that `infer` did not write
                yield Failure(**read_json(path))

    def record_failure(self, clip: Path, model: str, message: str) -> None:
        """Mark `clip` as failed in the tables until `clear_failure`. Its earlier outputs stay on disk."""
        input_path = os.path.realpath(clip)
        with self.lock:
            self._write_failure(Failure(input_path, compute_input_signature(Path(input_path)), model, message))

    def clear_failure(self, clip: Path) -> None:
        self._get_failure_path(os.path.realpath(clip)).unlink(missing_ok=True)

    def _migrate_failed_rows(self) -> None:
        """Record the failed rows of all-clips.csv, the only place where release 0.3 stored them."""
        with suppress(InputError):  # raised if the table is missing or unreadable; `_write_table` then backs it up
            for _, row in read_table(self.path / CLIPS_TABLE, {"file", "verdict", "note"}.issubset) or []:
                if row["verdict"] == "failed":
                    self._write_failure(Failure(row["file"], None, row.get("model", ""), row["note"]))

    # Tables

    def _write_table(self, name: str, rows: list[list[object]], old_checksum: str | None) -> str:
        """Write the table `name` and return its checksum. One that differs from `old_checksum` is backed up first."""
        path = self.path / name
        if path.is_file() and compute_output_checksum(path) != old_checksum:
            self._back_up_files([path])
        write_csv(path, rows)
        return compute_output_checksum(path)

    def write_tables(self) -> Path:
        """Derive both tables from the JSON files of this directory, and return the path of all-clips.csv."""
        with self.lock:
            clips = {
                _escape_surrogates(input_path): (record.summary, record.segments, record.model)
                for input_path, record in self._read_records().items()
            }
            for failure in self._read_failures():
                clips[_escape_surrogates(failure.input)] = (
                    ClipSummary("failed", note=failure.message),
                    [],
                    failure.model,
                )
            clip_rows: list[list[object]] = [["file", *ClipSummary._fields, "model"]]
            source_rows: list[list[object]] = [["file", *SEGMENT_COLUMNS, "model"]]
            for input_path, (summary, segments, model) in sorted(clips.items()):
                clip_rows.append([input_path, *summary, model])
                source_rows += [[input_path, *segment.to_row(), model] for segment in segments]
            checksums = {}
            with suppress(InputError):
                checksums = read_json(self.path / TABLE_CHECKSUMS)
            for name, rows in (SOURCES_TABLE, source_rows), (CLIPS_TABLE, clip_rows):
                checksums[name] = self._write_table(name, rows, checksums.get(name))
                write_json(self.path / TABLE_CHECKSUMS, checksums)
        return self.path / CLIPS_TABLE
