"""Timers that the benchmarks share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import click
import torch

CLI_PATH = Path(__file__).parents[1] / "cli.py"
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Environment:
    """The device and the temporary directory of one benchmark run."""

    device: torch.device
    directory: Path

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"


@dataclass(frozen=True)
class CommandCost:
    seconds: float  # Wall-clock time.
    megabytes: float  # Peak anonymous memory, which excludes memory-mapped files.

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def measure_call_rate(function: Callable[[], object], device: torch.device, seconds: float = 2.0) -> float:
    """Return the calls of `function` per second, measured for at least `seconds` after a warm-up."""
    for _ in range(3 if device.type == "cuda" else 1):
        function()
    call_count = 0
    start_time = time.perf_counter()
    while call_count < 2 or time.perf_counter() - start_time < seconds:
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        call_count += 1
    return call_count / (time.perf_counter() - start_time)


def measure_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of one call of `function`, and its duration in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def measure_command(*arguments: object, variables: Mapping[str, Path] | None = None) -> CommandCost:
    """Run `python cli.py` with `arguments` and further environment `variables`; return its time and peak memory."""
    command = [sys.executable, str(CLI_PATH), *map(str, arguments)]
    process_environment = os.environ | {name: str(path) for name, path in (variables or {}).items()}
    start_time = time.perf_counter()
    peak_kilobytes = 0
    with subprocess.Popen(command, env=process_environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            fields = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2].split()
            peak_kilobytes = max(peak_kilobytes, int(fields[0]) if fields else 0)
            time.sleep(POLL_SECONDS)
    if process.returncode:
        raise click.ClickException(f"{arguments[0]} exited with status {process.returncode}")
    return CommandCost(time.perf_counter() - start_time, peak_kilobytes / 1024)
