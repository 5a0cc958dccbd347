"""Usage checks and start-up of the command line."""

import subprocess
import sys
from pathlib import Path

import pytest
from synthetic_data import write_file

import cli
from core import VERSION


@pytest.mark.parametrize(
    ("arguments", "suggestion"),
    [
        (["--min-confidnce=0.5"], "--min-confidence"),
        (["--min-confidnce", "0.5"], "--min-confidence"),
        (["--audoi=a.wav"], "--audio"),
    ],
)
def test_mistyped_infer_option_is_usage_error(run_cli, arguments, suggestion):
    output = run_cli("infer", "clip.mp4", *arguments, exit_code=2)
    assert "No such option" in output
    assert suggestion in output
    assert not Path("scav-out").exists()


def test_clip_name_may_start_with_dashes(run_cli):
    assert "--g-f_I2yQa_000001.mp4: no such file" in run_cli("infer", "--g-f_I2yQa_000001.mp4", exit_code=1)


def test_version_is_printed(run_cli):
    assert run_cli("--version") == f"scav {VERSION}\n"


def test_help_does_not_import_torch():
    program = (
        "import sys, cli\n"
        "for command in [[], *([name] for name in cli.main.commands)]:\n"
        "    cli.main([*command, '--help'], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=Path(cli.__file__).parent, capture_output=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--out", "old.pt"], "already exists"), (["--out", "stage1.pth", "--overwrite"], "is an input file")],
)
def test_convert_keeps_existing_files(run_cli, arguments, cause):
    paths = [write_file(name, "content") for name in ("stage1.pth", "old.pt")]
    assert cause in run_cli("convert", "stage1.pth", *arguments, exit_code=1)
    assert [path.read_text() for path in paths] == ["content", "content"]
