"""An on-disk cache of per-sample arrays, so that each clip is decoded once.

Each column is a memory-mapped, append-only file, written under a lock. An SQLite index records a clip's rows after
they are on disk. A killed process therefore loses only unindexed rows, and appending does not disturb other readers.
"""

import hashlib
import os
import shutil
import sqlite3
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, chain, groupby
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from core.clips import Clip
from core.devices import log_message, prefetch
from core.files import InputError, require_file
from core.identity import ClipIdentity
from data import get_media_paths, get_sample_times, read_duration
from media.fingerprints import compute_file_digest, pack_fingerprints

CHUNK_SIZE = 16  # samples of a long video that are decoded together
COMMIT_INTERVAL = 256  # rows
SIZE_ESTIMATE_CLIP_COUNT = 100  # clips whose durations are read to estimate the disk usage
MIN_CLIPS_BEFORE_ABORT = 200  # clips that are decoded before a majority of failures stops the run
STARTUP_CHECK_ROW_COUNT = 4096  # rows whose checksums are verified at start-up; the rest are verified on first read

type Arrays = dict[str, np.ndarray]  # by column name, with one row for each sample
type Schedule = tuple[list[float], float]  # a clip's sample times and its duration, in seconds
type Decoder = Callable[[Clip, list[float], float], Arrays]  # takes a clip, sample times and the duration
type Failure = tuple[str, str]  # clip id, cause


class Column:
    """A file of rows with the shape and dtype of `example[0]`. Each row ends in a CRC-32, verified on first read."""

    def __init__(self, path: Path, example: np.ndarray) -> None:
        self.path = path
        self.row_dtype = np.dtype([("values", example.dtype, example.shape[1:]), ("checksum", np.uint32)], align=True)

    def map_rows(self, row_count: int) -> None:
        """Memory-map the first `row_count` rows of the file."""
        if row_count:
            self.records: np.ndarray = np.memmap(self.path, self.row_dtype, "r", shape=row_count)
        else:
            self.records = np.empty(0, self.row_dtype)
        self.is_verified = np.zeros(row_count, bool)

    def serialise_rows(self, values: np.ndarray) -> bytes:
        """Return the bytes that store the rows of `values`, with their checksums."""
        records = np.zeros(len(values), self.row_dtype)
        records["values"] = values
        records["checksum"] = [zlib.crc32(row.tobytes()) for row in records["values"]]
        return records.tobytes()

    def find_corrupt_rows(self, rows: np.ndarray) -> list[int]:
        """Return those of the indices `rows` whose checksums do not match."""
        values = self.records["values"]
        checksums = self.records["checksum"]
        for row in rows[~self.is_verified[rows]].tolist():
            self.is_verified[row] = zlib.crc32(values[row : row + 1].reshape(-1).data) == checksums[row]
        return rows[~self.is_verified[rows]].tolist()

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        if self.find_corrupt_rows(rows.ravel()):
            raise InputError(f"{self.path}: is corrupt. Delete its directory and add --resume to rebuild the cache.")
        return np.asarray(self.records["values"][rows])


@dataclass(frozen=True)
class CacheEntry:
    """A cached clip, and the rows that hold its samples."""

    clip: Clip
    rows: range
    visual_digest: str  # of its video or image file
    content_digest: str  # of all its files


@dataclass(frozen=True)
class CachedClips:
    """The result of `Cache.load`: the mapped columns, the clips in them, and the clips that could not be read."""

    columns: dict[str, Column]
    entries: list[CacheEntry]
    failures: list[Failure]

    def get_identities(self) -> list[ClipIdentity]:
        """Return the identity of each entry, with the fingerprints of all its samples."""
        column = self.columns["fingerprint"]
        fingerprints = column[np.fromiter(chain.from_iterable(entry.rows for entry in self.entries), int)]
        identities = []
        start = 0
        for entry in self.entries:
            packed = pack_fingerprints(fingerprints[start : start + len(entry.rows)])
            identities.append(ClipIdentity(entry.clip.id, entry.visual_digest, packed, entry.clip.recording))
            start += len(entry.rows)
        return identities


_resolve_directory = lru_cache(4096)(os.path.realpath)


def _resolve_path(path: Path) -> str:
    """Return the real path of a file. Directories are memoised, since one may contain a million files."""
    if path.is_symlink():
        return os.path.realpath(path)
    return os.path.join(_resolve_directory(path.absolute().parent), path.name)


def _catch_error[T](function: Callable[[], T], path: Path | None) -> T | str:
    """Return `function()`, or an error message if it fails on the media file `path`. One clip never stops a run."""
    try:
        return function()
    except InputError as error:
        return str(error)
    except ImportError:  # a missing package affects every clip
        raise
    except Exception as error:  # includes MemoryError; a decoder can raise nearly any exception on a damaged file
        return f"{path}: cannot be read ({type(error).__name__}: {' '.join(str(error).split())})"


def _read_schedule(clip: Clip) -> Schedule | str:
    """Return the clip's sample times and duration, or an error message if it cannot be read."""

    def read_schedule() -> Schedule:
        duration = read_duration(clip)
        return get_sample_times(clip, duration, dense=True), duration

    return _catch_error(read_schedule, clip.visual)


def _read_digest(path: Path) -> str | None:
    """Return the digest of the file at `path`, or None if it cannot be read."""
    try:
        return compute_file_digest(path)
    except InputError, OSError:
        return None


def create_cache_error(directory: Path, cause: Exception) -> InputError:
    """Return the error that reports a cache `directory` that cannot be read or written."""
    return InputError(f"{directory}: the cache cannot be used ({cause}). Give --cache another directory.")


def check_failure_rate(failures: Collection[Failure], clip_count: int) -> None:
    """Raise InputError if `failures` are more than half of `clip_count`."""
    if len(failures) * 2 > clip_count:
        _, cause = next(iter(failures))
        raise InputError(f"{len(failures)} of {clip_count} clips cannot be read, so check --data. The first: {cause}")


class Cache:
    """The cache in `directory`, with a column for each array of `example`.

    `decode` runs on threads. `encode` then converts its rows to the rows to store. Batches are padded to `batch_size`,
    because rounding depends on the batch's shape. `list_extra_files` gives the files that `decode` reads in addition to
    those that a clip names.
    """

    def __init__(
        self,
        directory: Path,
        example: Arrays,
        decode: Decoder,
        encode: Callable[[Arrays], Arrays] = dict,
        batch_size: int = 1,
        list_extra_files: Callable[[Clip], Sequence[Path]] = lambda _: (),
    ) -> None:
        self.directory = directory
        self.decode = decode
        self.encode = encode
        self.batch_size = batch_size
        self.list_extra_files = list_extra_files
        self.columns = {name: Column(directory / f"{name}.bin", rows) for name, rows in example.items()}

    def load(self, clips: Sequence[Clip], strict: bool = True) -> CachedClips:
        """Add those of `clips` that are not cached, and map the columns. If `strict`, most clips must be readable."""
        keyed_clips = []
        failures = []
        for clip in clips:
            try:
                keyed_clips.append((clip, self._compute_key(clip)))
            except InputError as error:
                failures.append((clip.id, str(error)))
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / "lock"), closing(sqlite3.connect(self.directory / "index.db")) as database:
                row_count = self._repair_index(database)
                cached_keys = {key for (key,) in database.execute("SELECT key FROM clips")}
                new_clips = {key: clip for clip, key in keyed_clips if key not in cached_keys}
                errors = self._append_clips(database, new_clips, row_count, len(cached_keys), strict)
                index = {
                    key: (range(first, stop), visual_digest, content_digest)
                    for key, first, stop, visual_digest, content_digest in database.execute("SELECT * FROM clips")
                }
        except (OSError, sqlite3.Error) as error:
            raise create_cache_error(self.directory, error) from error
        failures += [(clip.id, errors[key]) for clip, key in keyed_clips if key in errors]
        if strict:
            check_failure_rate(failures, len(clips))
        entries = [CacheEntry(clip, *index[key]) for clip, key in keyed_clips if key in index]
        return CachedClips(self.columns, entries, failures)

    def _list_files(self, clip: Clip) -> tuple[Path, ...]:
        """Return every file that `clip` is decoded from. The first is its video or image file."""
        return *get_media_paths(clip), *clip.frames, *self.list_extra_files(clip)

    def _compute_key(self, clip: Clip) -> str:
        """Return a key that changes with the path, size or modification time of any of the clip's files."""
        paths = self._list_files(clip)
        real_paths = {path: _resolve_path(path) for path in dict.fromkeys(paths)}
        file_states = []
        for path, real_path in real_paths.items():
            status = require_file(path)
            file_states.append((real_path, status.st_size, status.st_mtime_ns))
        description = repr((sorted(file_states), (os.path.basename(real_paths[paths[0]]), clip.time, clip.start)))
        return hashlib.blake2b(description.encode(), digest_size=16).hexdigest()

    def _compute_digests(self, clips: Collection[Clip]) -> Iterator[list[str | None]]:
        """Yield the digests of each clip's files. Threads hash each file once, however many of `clips` share it."""
        paths_by_clip = [self._list_files(clip) for clip in clips]
        new_digests = prefetch(_read_digest, dict.fromkeys(chain.from_iterable(paths_by_clip)))
        digests: dict[Path, str | None] = {}
        for paths in paths_by_clip:
            for path in paths:
                if path not in digests:
                    digests[path] = next(new_digests)
            yield [digests[path] for path in paths]

    def _encode_rows(self, rows: list[Arrays]) -> Arrays:
        """Return `encode` of up to `batch_size` decoded `rows`."""
        padded_rows = rows + rows[-1:] * (self.batch_size - len(rows))
        batch = {name: np.stack([row[name] for row in padded_rows]) for name in rows[0]}
        return {name: values[: len(rows)] for name, values in self.encode(batch).items()}

    def _repair_index(self, database: sqlite3.Connection) -> int:
        """Make the index and the column files consistent after a kill or a disk error. Return the row count."""
        columns = self.columns.values()
        for column in columns:
            column.path.touch()
        complete_row_count = min(column.path.stat().st_size // column.row_dtype.itemsize for column in columns)
        with database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS clips (key TEXT PRIMARY KEY, first INT, stop INT, digest, content)"
            )
            database.execute("DELETE FROM clips WHERE stop > ?", (complete_row_count,))
            spans = database.execute("SELECT key, first, stop FROM clips").fetchall()
            row_count = max((stop for _, _, stop in spans), default=0)
            for column in columns:
                os.truncate(column.path, row_count * column.row_dtype.itemsize)
                column.map_rows(row_count)
            used_rows = np.array([row for _, first, stop in spans for row in range(first, stop)], int)
            sampled_rows = used_rows[:: len(used_rows) // STARTUP_CHECK_ROW_COUNT + 1]
            if any(column.find_corrupt_rows(sampled_rows) for column in columns):
                corrupt_rows = {row for column in columns for row in column.find_corrupt_rows(used_rows)}
                keys = [(key,) for key, first, stop in spans if not corrupt_rows.isdisjoint(range(first, stop))]
                database.executemany("DELETE FROM clips WHERE key = ?", keys)
                message = f"{self.directory}: {len(keys):,} cached clips are corrupt, and will be decoded again"
                log_message(message, any_rank=True)
        return row_count

    def _check_disk_space(self, clips: list[Clip]) -> None:
        """Raise InputError if `clips` would not fit. Their row count is estimated from a sample of their durations."""
        schedules = [_read_schedule(clip) for clip in clips[:: len(clips) // SIZE_ESTIMATE_CLIP_COUNT + 1]]
        sample_counts = [len(schedule[0]) for schedule in schedules if not isinstance(schedule, str)]
        row_bytes = sum(column.row_dtype.itemsize for column in self.columns.values())
        required_bytes = len(clips) * np.mean(sample_counts or 1) * row_bytes
        free_bytes = shutil.disk_usage(self.directory).free
        message = f"Caching {len(clips):,} clips in {self.directory}: about {required_bytes / 1e6:,.0f} MB"
        log_message(message, any_rank=True)
        if required_bytes > free_bytes:
            raise InputError(
                f"{self.directory}: only {free_bytes / 1e6:,.0f} MB is free. Give --cache a directory with more space."
            )

    def _decode_chunks(self, clips: dict[str, Clip]) -> Iterator[tuple[str, Arrays | str]]:
        """Yield (key, decoded rows or an error message) for `clips`. Chunks bound the memory of a long video."""

        def generate_jobs() -> Iterator[tuple[str, Schedule | str]]:
            for key, schedule in zip(clips, prefetch(_read_schedule, clips.values()), strict=True):
                if isinstance(schedule, str):
                    yield key, schedule
                    continue
                times, duration = schedule
                for chunk_times in batched(times, CHUNK_SIZE):
                    yield key, (list(chunk_times), duration)

        def run_job(job: tuple[str, Schedule | str]) -> tuple[str, Arrays | str]:
            key, schedule = job
            if isinstance(schedule, str):
                return key, schedule
            return key, _catch_error(lambda: self.decode(clips[key], *schedule), clips[key].visual)

        return prefetch(run_job, generate_jobs())

    def _append_clips(
        self, database: sqlite3.Connection, clips: dict[str, Clip], row_count: int, cached_count: int, strict: bool
    ) -> dict[str, str]:
        """Decode `clips` and append them to the `row_count` rows of the `cached_count` clips that are stored.

        Return the error message for each key that failed. Failures are not cached, so the next run retries them.
        """
        errors: dict[str, str] = {}
        if not clips:
            return errors
        self._check_disk_space(list(clips.values()))
        pending_rows: list[Arrays] = []
        committed_row_count = row_count
        with ExitStack() as stack:
            files = {name: stack.enter_context(column.path.open("ab")) for name, column in self.columns.items()}

            def write_pending_rows(min_count: int) -> None:
                while len(pending_rows) >= min_count:
                    for name, values in self._encode_rows(pending_rows[: self.batch_size]).items():
                        files[name].write(self.columns[name].serialise_rows(values))
                    del pending_rows[: self.batch_size]

            digests_by_clip = self._compute_digests(clips.values())
            chunks_by_clip = groupby(self._decode_chunks(clips), key=lambda chunk: chunk[0])
            progress_bar = tqdm(chunks_by_clip, "cache", len(clips), unit="clip", disable=None)
            for attempted_count, (key, chunks) in enumerate(progress_bar, 1):
                first_row = row_count
                for _, chunk in chunks:
                    if isinstance(chunk, str):
                        errors.setdefault(key, chunk)
                        continue
                    decoded_rows = [dict(zip(chunk, row, strict=True)) for row in zip(*chunk.values(), strict=True)]
                    pending_rows += decoded_rows
                    row_count += len(decoded_rows)
                    write_pending_rows(self.batch_size)
                digests = next(digests_by_clip)
                if None in digests:
                    errors.setdefault(key, f"{self._list_files(clips[key])[digests.index(None)]}: cannot be read")
                if key not in errors:
                    content_digest = hashlib.md5(repr(digests).encode()).hexdigest()
                    record = key, first_row, row_count, digests[0], content_digest
                    database.execute("INSERT INTO clips VALUES (?, ?, ?, ?, ?)", record)
                if row_count - committed_row_count >= COMMIT_INTERVAL or attempted_count == len(clips):
                    write_pending_rows(1)
                    for file in files.values():
                        file.flush()
                        os.fsync(file.fileno())
                    database.commit()
                    committed_row_count = row_count
                if strict and attempted_count >= MIN_CLIPS_BEFORE_ABORT:
                    check_failure_rate(errors.items(), attempted_count + cached_count)
        for column in self.columns.values():
            column.map_rows(row_count)
        return errors
