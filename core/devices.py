"""Device and precision selection, thread pools, and torchrun's process group."""

import ctypes
import os
import platform
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

from tqdm import tqdm
lazy import torch
lazy import torch.distributed as dist

from core.files import InputError

CPU_COUNT = min(32, os.process_cpu_count() or 1)
RANK_TIMEOUT = timedelta(hours=12)  # nodes may finish caching hours apart, and NCCL's default is ten minutes
M_TRIM_THRESHOLD = -1  # parameter of glibc's mallopt
M_MMAP_MAX = -4  # parameter of glibc's mallopt


def diagnose_gpu(index: int) -> str | None:
    """Return the reason why torch cannot use the NVIDIA GPU `index`, or None if it can."""
    if not torch.cuda.is_available():
        return f"has no driver for CUDA {torch.version.cuda}"
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    targets = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))  # empty for ROCm
    supported = [(target_type, int(version)) for target_type, version in targets if int(version) <= capability]
    # A binary (sm) runs on later GPUs of its major version, and PTX (compute) runs on all later GPUs.
    if not targets or any(target_type == "compute" or version // 10 == major for target_type, version in supported):
        return None
    return f"(compute capability {major}.{minor}) is too {'new' if supported else 'old'} for torch {torch.__version__}"


def choose_device(name: str = "auto") -> torch.device:
    """Return the device for a --device value: auto, cpu, cuda or cuda:N. A CUDA device becomes the current one."""
    name = name.lower()
    if name.partition(":")[0] == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    gpu_names = [f"cuda:{index}" for index in range(gpu_count)]
    if name == "auto" and not gpu_count:
        return torch.device("cpu")
    if not gpu_count or name not in ("auto", "cuda", *gpu_names):
        cause = "not on this machine" if name.startswith("cuda") else "not supported"
        raise InputError(f"--device {name}: {cause}; choose from {', '.join(['auto', 'cpu', *gpu_names])}")
    if name in gpu_names:
        index = gpu_names.index(name)
    elif (rank_count := _get_torchrun_variable("LOCAL_WORLD_SIZE", 1)) > gpu_count:
        raise InputError(
            f"torchrun started {rank_count} ranks on this machine, but its GPU count is {gpu_count};"
            f" give --nproc-per-node {gpu_count}, or --device cpu"
        )
    else:
        index = _get_torchrun_variable("LOCAL_RANK", 0)
    if defect := diagnose_gpu(index):
        advice = f"GPU {index} {defect}; install a compatible build from pytorch.org"
        if name != "auto" or get_world_size() > 1:  # all ranks must use the same type of device
            raise InputError(f"--device {name}: {advice}")
        log_message(f"Using the CPU: {advice}")
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_precision(device: torch.device, training: bool = False) -> torch.dtype:
    """Return the fastest floating-point dtype on `device`.

    On CUDA, training uses bf16 for its range, and inference uses fp16, whose masks are closer to those of fp32.
    """
    if device.type == "cuda":
        return torch.bfloat16 if training and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def autocast(device: torch.device, dtype: torch.dtype | None = None) -> torch.autocast:
    """Return a context that enables mixed precision in `dtype`, or disables it if `dtype` is None or float32."""
    enabled = dtype not in (None, torch.float32)
    return torch.autocast(device.type, dtype if enabled else None, enabled=enabled)


def configure_allocator() -> None:
    """Make glibc reuse large blocks. By default it unmaps them, so each CPU step page-faults its activations again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def _get_torchrun_variable(name: str, default: int) -> int:
    """Return an environment variable under torchrun, else `default`: schedulers set them for single processes too."""
    return int(os.environ[name]) if "TORCHELASTIC_RUN_ID" in os.environ else default


def get_rank() -> int:
    """Return this process's rank under torchrun, else 0."""
    return _get_torchrun_variable("RANK", 0)


def get_world_size() -> int:
    """Return the number of ranks under torchrun, else 1."""
    return _get_torchrun_variable("WORLD_SIZE", 1)


@contextmanager
def join_process_group(device: torch.device) -> Iterator[None]:
    """Initialise the default process group for `device`, if there are several ranks.

    The group is not destroyed after an exception, because NCCL would block until the other ranks exit.
    """
    if get_world_size() > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=RANK_TIMEOUT)
    yield
    if get_world_size() > 1:
        dist.destroy_process_group()


def wait_for_ranks() -> None:
    """Block until every rank has called this function."""
    with join_process_group(torch.device("cpu")):
        dist.barrier()


def log_message(message: str, any_rank: bool = False) -> None:
    """Print `message` above any progress bar. Under torchrun only rank 0 prints, unless `any_rank` is set."""
    if any_rank or get_rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def prefetch[A, B](function: Callable[[A], B], items: Iterable[A], threads: int = CPU_COUNT) -> Iterator[B]:
    """Yield `function(item)` in order from a thread pool, buffering at most two results for each thread."""
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items, buffersize=2 * threads)
