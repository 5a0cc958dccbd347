"""The loop of the `infer` command over its input files."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
lazy from av import FFmpegError

from core.files import InputError
from inference.output_directory import OutputDirectory
from inference.records import ClipRecord, compute_checksum, compute_input_signature
lazy from checkpoint import compute_model_digest
lazy from core.devices import get_rank, get_world_size, log_message, wait_for_ranks
lazy from core.discovery import expand_input_path
lazy from inference.localiser import Localiser
lazy from inference.outputs import write_clip_outputs
lazy from media.demo import is_demo_video


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """The options of `infer`. Times are in seconds, and `rate` is in frames per second."""

    output_directory: Path
    audio: Path | None
    audio_track: int | None
    checkpoint: str | None
    source_count: int | None
    min_confidence: float | None
    start: float
    end: float | None
    rate: float
    write_video: bool
    write_masks: bool
    overwrite: bool
    device: str


def record_missing_clip(clip: Path, output_directory: Path) -> None:
    """Add a `failed` row for `clip`, which does not exist, without importing torch."""
    directory = OutputDirectory(output_directory)
    directory.record_failure(clip, "", f"{clip}: no such file or directory")
    directory.write_tables()


def get_file_version(path: Path) -> tuple[int, int] | None:
    """Return the size and modification time of `path`, or None if it cannot be accessed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation of Python, NumPy, or torch on any device."""
    return isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error)


def describe_clip_error(clip: Path, error: Exception) -> str | None:
    """Return one line that names the file and the cause if `error` concerns only `clip`, else None."""
    if isinstance(error, InputError):
        return " ".join(str(error).splitlines())
    if is_out_of_memory(error):
        return f"{clip}: out of memory; try --device cpu, or a copy of lower resolution"
    if isinstance(error, FFmpegError):
        return f"{clip}: FFmpeg failed ({error.strerror})"
    if isinstance(error, OSError):
        return f"{error.filename or clip}: {error.strerror or error}"
    return None


def format_clip_line(clip: Path, record: ClipRecord, was_finished: bool) -> str:
    """Return the line that is printed for `clip`: its verdict and score, and the file to open."""
    summary = record.summary
    score = "" if summary.score is None else f", score {summary.score:.2f}"
    track = ""
    if record.audio_track_count > 1:
        track = f" (--audio-track {record.audio_track}, of 0 to {record.audio_track_count - 1})"
    location = f"{'already in' if was_finished else 'see'} {record.get_preview_path()}"
    return f"{summary.verdict}{score}: {clip}{track}; {location}"


class ClipProcessor:
    """Writes the outputs of one clip at a time into `directory`, with one model and one set of `options`."""

    def __init__(self, localiser: Localiser, directory: OutputDirectory, options: InferenceOptions) -> None:
        self.localiser = localiser
        self.directory = directory
        self.options = options
        self.model_digest = compute_model_digest(localiser.model)

    def compute_job_digest(self, clip: Path) -> str:
        """Return a digest of everything that the outputs of `clip` depend on. It excludes directory names."""
        options = self.options
        settings = (
            self.model_digest,
            get_file_version(clip),
            options.audio and (options.audio.name, get_file_version(options.audio)),
            options.audio_track,
            options.source_count,
            options.min_confidence,
            options.start,
            options.end,
            options.rate,
            options.write_video,
            options.write_masks,
        )
        return compute_checksum(ascii(settings).encode())

    def analyse_clip(self, clip: Path, job_digest: str) -> ClipRecord:
        """Run the model on `clip` and publish its outputs, unless the input has changed since `job_digest`."""
        options = self.options
        analysis = self.localiser.file(
            clip,
            audio=options.audio,
            audio_track=options.audio_track,
            sources=options.source_count,
            min_confidence=options.min_confidence,
            start=options.start,
            end=options.end or math.inf,
            rate=options.rate,
        )
        input_path = os.path.realpath(clip)
        header = {
            "model": self.localiser.name,
            "input": input_path,
            "input_signature": compute_input_signature(Path(input_path)),
            "job": job_digest,
        }
        with self.directory.create_staging_directory() as staging:
            suffixes = write_clip_outputs(
                analysis, staging, header, write_video=options.write_video, write_masks=options.write_masks
            )
            if self.compute_job_digest(clip) != job_digest:
                inputs = f"{clip} or {options.audio}" if options.audio else clip
                raise InputError(f"{inputs}: changed while it was being read; run again once it is complete")
            return self.directory.publish_outputs(clip, staging, suffixes)

    def process_clip(self, clip: Path) -> bool:
        """Analyse `clip` unless it is finished, print its verdict or its error, and return whether it succeeded."""
        try:
            self.directory.relocate_record(clip)
            job_digest = self.compute_job_digest(clip)
            finished = None if self.options.overwrite else self.directory.find_finished_record(clip, job_digest)
            record = finished or self.analyse_clip(clip, job_digest)
        except Exception as error:
            message = describe_clip_error(clip, error)
            if message is None:
                raise
            click.echo(f"Error: {message}", err=True)
            self.directory.record_failure(clip, self.localiser.name, message)
            return False
        self.directory.clear_failure(clip)
        if record.summary.note:
            click.echo(f"Warning: {record.summary.note}", err=True)
        click.echo(format_clip_line(clip, record, was_finished=finished is not None))
        return True


def run_inference(inputs: Sequence[Path], options: InferenceOptions) -> int:
    """Process this rank's part of the files and directories `inputs`, and return the number of clips that failed."""
    clips = list(dict.fromkeys(clip for path in inputs for clip in expand_input_path(path, bool(options.audio))))
    allow_demo = not options.checkpoint and all(map(is_demo_video, clips))
    localiser = Localiser(options.checkpoint, options.device, allow_demo)
    localiser.create_source_filter(options.source_count, options.min_confidence)  # reports invalid options once
    log_message(f"Model: {localiser.name} ({localiser.model.recipe.name} recipe, stage {localiser.model.stage})")
    directory = OutputDirectory(options.output_directory, [*clips, *filter(None, [options.audio])])
    processor = ClipProcessor(localiser, directory, options)
    try:
        failure_count = sum(not processor.process_clip(clip) for clip in clips[get_rank() :: get_world_size()])
    finally:  # the tables list the finished clips after an interrupt too
        table_path = directory.write_tables()
    if len(clips) > 1:
        log_message(f"Every clip's verdict is in {table_path}")
    if get_world_size() > 1:  # torchrun stops all ranks when one exits with an error
        wait_for_ranks()
    return failure_count
