"""Check the installed wheel next to user modules with the same names as SCAV's.

Usage, from an empty directory: python check_wheel.py WHEEL
"""

import ast
import json
import pickle
import subprocess
import sys
import zipfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import numpy as np

wheel = zipfile.ZipFile(sys.argv[1])
file_names = [name for name in wheel.namelist() if ".dist-info/" not in name]
assert {name.split("/")[0] for name in file_names} == {"scav"}, file_names
assert "scav/starter.pt" in file_names
assert "scav/user_script.py" not in file_names

checkout = Path(__file__).parents[1]
for path in [*checkout.glob("*/*.pt"), *checkout.glob("*/*.safetensors")]:
    package = f"scav/{path.parent.name}"
    if f"{package}/__init__.py" in file_names:
        assert f"{package}/{path.name}" in file_names, f"add {path} to only-include in pyproject.toml"

source_names = [name for name in file_names if name.endswith(".py")]
for module in {Path(name.split("/")[1]).stem for name in source_names} - {"scav", "__init__"}:
    Path(f"{module}.py").write_text(f"raise SystemExit('SCAV imported {module}.py from the working directory')\n")
sys.path.insert(0, str(Path.cwd()))

import scav.cli  # noqa: E402

scav.cli.main(["--help"], "scav", standalone_mode=False)
assert scav.__version__ == version("scav")
assert "torch" not in sys.modules

from scav.media.demo import synthesise_audio, write_shapes_video  # noqa: E402

waveform = synthesise_audio("ball", 1, np.random.default_rng(0))
write_shapes_video(Path("clip.mp4"), [("ball", 80, 60, 40, 0)], waveform, (160, 120), 8, 0)
subprocess.run(["scav", "infer", "clip.mp4"], check=True)
assert json.loads(Path("scav-out/clip.json").read_text())["model"] == "starter"
assert len(list(scav.Localiser().file("clip.mp4"))) == 10
model = scav.load("starter")
assert isinstance(model, scav.Model)

# DataLoader workers receive their data set as a pickle, which names the package's modules.
Path("clips.csv").write_text("id,video\na,clip.mp4\nb,clip.mp4\n")
dataset = pickle.loads(pickle.dumps(scav.DuetDataset("clips.csv", model)))
assert dataset[0][0].shape == (3, 224, 448)

# A lazy import that the build hook missed would fail only on first use, so resolve each one.
for name in source_names:
    for statement in ast.parse(wheel.read(name)).body:
        if isinstance(statement, ast.ImportFrom) and statement.is_lazy:
            imported_module = import_module(statement.module)
            for alias in statement.names:
                getattr(imported_module, alias.name)
print("The wheel works.")
