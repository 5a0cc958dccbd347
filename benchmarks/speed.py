"""Times SCAV and a plain implementation in the same run: python -m benchmarks.speed --help

`train`, `model`, `eval` and `score` use generated inputs and untrained weights, so they need no download.
"""

import tempfile
from pathlib import Path

import click
import torch

from benchmarks.commands import benchmark_commands, benchmark_scale
from benchmarks.inference import benchmark_infer, benchmark_model
from benchmarks.scoring import benchmark_evaluation, benchmark_masks, benchmark_scoring
from benchmarks.timing import Environment
from benchmarks.training import benchmark_training
from core.devices import CPU_COUNT, choose_device, choose_precision

BENCHMARKS = [
    benchmark_training,
    benchmark_model,
    benchmark_infer,
    benchmark_evaluation,
    benchmark_scoring,
    benchmark_scale,
    benchmark_commands,
    benchmark_masks,
]


@click.group(commands=BENCHMARKS, chain=True, context_settings={"show_default": True})
@click.option("--device", "device_name", default="auto", help="auto, cpu, cuda or cuda:N.")
@click.pass_context
def main(context: click.Context, device_name: str) -> None:
    """Run the named benchmarks in order."""
    device = choose_device(device_name)
    context.obj = Environment(device, Path(context.with_resource(tempfile.TemporaryDirectory())))
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    click.echo(f"{hardware}, {CPU_COUNT} cores, {choose_precision(device)}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
