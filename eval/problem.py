"""Where a problem's files are, and how they become importable. Nothing here needs torch."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from eval import ROOT
from eval.errors import ConfigError
from eval.suite import read_yaml

NOT_THE_PROBLEMS = ("eval", "submission")  # the harness takes the place of the one, the user's file of the other


@dataclass(frozen=True)
class Problem:
    folder: Path
    modules: dict[str, Path]  # by the name under which they are imported

    @property
    def task_file(self) -> Path:
        return self.folder / "task.yml"


def locate(folder: Path | None) -> Problem:
    """The problem in `folder`, by default our own. Refuses kinds of problem that the harness cannot run."""
    folder = (folder or ROOT).resolve()
    if not folder.is_dir():
        raise ConfigError(f"the problem {folder} is not a folder")
    task = read_yaml(folder / "task.yml") if (folder / "task.yml").exists() else {}
    if task.get("multi_gpu"):
        raise ConfigError(f"the problem {folder.name} needs several GPUs (multi_gpu), and the harness runs on one")
    if task.get("lang", "py") != "py":
        raise ConfigError(f"the problem {folder.name} is written in {task['lang']!r}, and the harness runs only Python")
    files = {path.name: path for path in folder.glob("*.py") if path.stem in ("task", "reference", "hooks", "utils")}
    try:
        files |= {entry["name"]: folder / entry["source"] for entry in task.get("files") or ()}
        modules = {Path(name).stem: path.resolve() for name, path in files.items() if name.endswith(".py")}
    except (KeyError, TypeError, AttributeError):
        raise ConfigError(f"{folder / 'task.yml'}: each of `files` must have a name and a source") from None
    modules = {name: path for name, path in modules.items() if name not in NOT_THE_PROBLEMS}
    for name in sorted({"task", "reference", *modules}):
        if not (path := modules.get(name, folder / f"{name}.py")).is_file():
            raise ConfigError(f"the problem {folder.name} lacks {path}")
    return Problem(folder, modules)


def make_importable(problem: Problem, on_load: Callable[[ModuleType], None] = lambda module: None) -> None:
    """Let the problem's modules win over any others of the same names, without its folder hiding anything else."""
    sys.meta_path.insert(0, _Finder(problem.modules, on_load))
    sys.path.append(str(problem.folder))


class _Finder:
    def __init__(self, modules: Mapping[str, Path], on_load: Callable[[ModuleType], None]) -> None:
        self.modules, self.on_load = modules, on_load

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        on_load = self.on_load

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                on_load(module)

        return spec_from_file_location(name, self.modules[name], loader=Loader(name, str(self.modules[name])))
