"""Tests run offline: the backbones get seeded random weights, and all media is generated."""

import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
from click.testing import CliRunner
from hypothesis import HealthCheck, settings
from safetensors.torch import save_file

import cli
from core.backbones import DINO, RESNET
from media.demo import generate_demo_set

REPOSITORY_ROOT = Path(cli.__file__).parent

settings.register_profile(
    "quick", max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    """Turn each deprecation warning that a module of this repository triggers into an error."""
    modules = [path.stem for pattern in ("*.py", "tests/**/*.py") for path in REPOSITORY_ROOT.glob(pattern)]
    packages = [rf"{path.parent.name}(\.\w+)*" for path in REPOSITORY_ROOT.glob("*/__init__.py")]
    module_pattern = "|".join([*modules, *packages])
    for category in "DeprecationWarning", "PendingDeprecationWarning", "FutureWarning":
        config.addinivalue_line("filterwarnings", f"error::{category}:({module_pattern})$")


@pytest.fixture(scope="session", autouse=True)
def offline_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    for name in RESNET, DINO:
        save_file(timm.create_model(name).state_dict(), directory / f"{name}.safetensors")
    os.environ |= {"SCAV_WEIGHTS": str(directory), "SCAV_CACHE": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def run_cli():
    """A function that runs a command in this process and returns its output. An error must be a single line."""

    def run_command(*arguments, exit_code=0):
        result = CliRunner().invoke(cli.main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        if exit_code == 1:
            assert len(result.stderr.splitlines()) == 1, result.stderr
        if exit_code == 0:
            assert all(line.startswith("Warning: ") for line in result.stderr.splitlines()), result.stderr
        return result.output

    return run_command


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    """A demo set with six training clips and six test clips."""
    pytest.importorskip("av")
    return generate_demo_set(tmp_path_factory.mktemp("shapes"), train_count=6, test_count=6)


@pytest.fixture(scope="session")
def checkpoint_directory(run_cli, demo_directory, offline_weights, tmp_path_factory):
    """A directory with paper1.pt, paper2.pt, plus1.pt and plus2.pt, each trained for one step."""
    directory = tmp_path_factory.mktemp("trained")
    options = "--data", demo_directory, "--max-steps", 1, "--batch-size", 2
    for recipe in "paper", "plus":
        run_cli("train1", "--recipe", recipe, "--out", directory / f"{recipe}1.pt", *options)
        run_cli("train2", "--prior", directory / f"{recipe}1.pt", "--out", directory / f"{recipe}2.pt", *options)
    return directory


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real files beside the repository. Skips the test if there is none."""
    directory = Path(__file__).parents[2] / "shared/data"
    if not directory.exists():
        pytest.skip("no ../shared/data")
    return directory


@pytest.fixture
def video_directory(demo_directory):
    """A directory named videos, with four demo videos named clip0.mp4 to clip3.mp4."""
    Path("videos").mkdir()
    for index in range(4):
        shutil.copy(demo_directory / f"videos/scav_demo_train_00{index}.mp4", f"videos/clip{index}.mp4")
    return Path("videos")
