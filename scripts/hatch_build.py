"""Hatch hooks that build the wheel. All modules go into the package `scav`, so that none shadows a user's `data.py`."""

import ast
import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

# The public names are imported lazily, so that `scav --help` does not import torch.
INIT_TEMPLATE = '''"""SCAV: find which things in a video make its sounds. Start at `Localiser` or `load`."""

from scav.core import VERSION as __version__
lazy from scav.scav import {imports}

__all__ = {public_names}
'''
FROM_IMPORT = re.compile(r"^(?P<prefix>\s*(?:lazy )?from )(?P<module>[\w.]+)(?= import )", re.MULTILINE)


def get_module_path(root: Path, module: str) -> Path:
    """Return the source file of the dotted name `module` below `root`. The file may not exist."""
    path = root.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def read_imported_modules(root: Path) -> dict[str, str]:
    """Return the source, by module name, of cli.py, scav.py and every module below `root` that they import.

    Following the imports keeps a user's own scripts in the checkout out of the wheel.
    """
    sources: dict[str, str] = {}
    pending_modules = ["cli", "scav"]
    while pending_modules:
        module = pending_modules.pop()
        path = get_module_path(root, module)
        if module not in sources and path.exists():
            sources[module] = path.read_text("utf-8")
            pending_modules.append(module.partition(".")[0])
            pending_modules.extend(match["module"] for match in FROM_IMPORT.finditer(sources[module]))
    return sources


def parse_public_names(source: str) -> list[str]:
    """Return the `__all__` of the module whose text is `source`."""
    match = re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)
    assert match, "scav.py has no __all__"
    return list(ast.literal_eval(match[1]))


class RequirementsHook(MetadataHookInterface):
    """Take the dependencies from requirements.txt, without its development section."""

    def update(self, metadata: dict[str, Any]) -> None:
        requirements = Path(self.root, "requirements.txt").read_text("utf-8")
        metadata["dependencies"] = requirements.partition("# For development")[0].split()


class PackageHook(BuildHookInterface):  # type: ignore[type-arg]
    """Add the modules to the wheel, with `scav.` prefixed to their imports of each other."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("SCAV has no editable install: run `python cli.py` in the checkout, or `pip install .`")
        root = Path(self.root)
        sources = read_imported_modules(root)

        def qualify_import(match: re.Match[str]) -> str:
            return f"{match['prefix']}scav.{match['module']}" if match["module"] in sources else match[0]

        files = {
            get_module_path(root, module).relative_to(root): FROM_IMPORT.sub(qualify_import, source)
            for module, source in sources.items()
        }
        public_names = parse_public_names(sources["scav"])
        files[Path("__init__.py")] = INIT_TEMPLATE.format(imports=", ".join(public_names), public_names=public_names)
        files[Path("py.typed")] = ""
        self.temporary_directory = tempfile.TemporaryDirectory()
        for relative_path, source in files.items():
            path = self.temporary_directory.name / relative_path
            path.parent.mkdir(exist_ok=True)
            path.write_text(source, "utf-8")
            build_data["force_include"][str(path)] = relative_path.as_posix()  # pyproject.toml prefixes "scav/"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.temporary_directory.cleanup()
