"""Find, without running anything, the user's and mxmoe's modules that a submission imports."""

import ast
import importlib.util
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from leaderboard.errors import BoardError

LIBRARY = "mxmoe"
HOME = Path(__file__).resolve().parents[1]  # holds eval/, leaderboard/ and the built-in problem
_KERNEL_FILE = re.compile(r"\w[\w/-]{0,200}\.(cu|cuh|hip|c|cc|cpp|h|hpp|ptx|s)")


@dataclass(frozen=True)
class Module:
    name: str
    path: Path
    root: Path  # the folder on the import path that holds it
    text: str
    tree: ast.Module

    @property
    def label(self) -> str:
        return self.path.relative_to(self.root).as_posix()

    def absolute(self, node: ast.ImportFrom) -> str:
        """The full name of the module that `node` imports from."""
        package = self.name if self.path.name == "__init__.py" else self.name.rpartition(".")[0]
        try:
            return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        except ImportError as error:
            raise BoardError(f"{self.label}, line {node.lineno}: {error}") from None

    def imported_names(self) -> Iterator[str]:
        """Every name that an import statement, at any depth, could load as a module."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield (base := self.absolute(node))
                yield from (f"{base}.{alias.name}" for alias in node.names)

    def kernel_files(self) -> Iterator[Path]:
        """The C++ and assembly files beside the module that it names."""
        for node in ast.walk(self.tree):
            name = node.value if isinstance(node, ast.Constant) else None
            if isinstance(name, str) and _KERNEL_FILE.fullmatch(name) and (self.path.parent / name).is_file():
                yield self.path.parent / name


def with_parents(name: str) -> list[str]:
    """`a.b` gives `a` and `a.b`: the modules that importing it runs, in order."""
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]


def read_module(name: str, path: Path, root: Path) -> Module:
    try:
        text = importlib.util.decode_source(path.read_bytes())
        return Module(name, path, root, text, ast.parse(text, str(path)))
    except OSError as error:
        raise BoardError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        raise BoardError(f"{path} is not valid Python: {error}") from None


class Finder:
    """Resolves module names as Python would for a submission: its folder, then mxmoe's."""

    def __init__(self, submission: Path) -> None:
        path = submission.resolve()
        self.folder = path.parent
        self.entry = read_module(path.stem, path, self.folder)
        self._found: dict[str, Module | None] = {path.stem: self.entry}

    def root_of(self, name: str) -> Path:
        if name.partition(".")[0] == LIBRARY:
            for root in (self.folder, HOME):
                if (root / LIBRARY / "__init__.py").is_file():
                    return root
            if (spec := importlib.util.find_spec(LIBRARY)) and spec.origin:
                return Path(spec.origin).parents[1]
        return self.folder

    def find(self, name: str) -> Module | None:
        """The module called `name`, or None if it is neither the user's nor mxmoe's."""
        if name not in self._found:
            root = self.root_of(name)
            stem = root.joinpath(*name.split("."))
            paths = [path for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()]
            self._found[name] = read_module(name, paths[0], root) if paths else None
        return self._found[name]

    def exists(self, name: str) -> bool:
        """Whether `name` is a module, or a folder of modules that has no `__init__.py`."""
        return bool(self.find(name)) or any(self.root_of(name).joinpath(*name.split(".")).glob("*.py"))

    def is_joined(self, name: str) -> bool:
        """Whether a bundle must hold `name`. The runner has the installed packages and the problem's own files."""
        top = name.partition(".")[0]
        if top in ("task", "reference", "eval"):
            return False
        if top == "utils" and (reference := self.find("reference")) and top in reference.imported_names():
            return False
        # Python prefers an installed package to a bare folder of the same name.
        return bool(self.find(top) or (self.exists(top) and not _is_installed(top)))


def _is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None
