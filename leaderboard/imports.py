"""Find, without running anything, the user's and mxmoe's modules that a submission imports."""

import ast
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from leaderboard.errors import BoardError

LIBRARY = "mxmoe"
HOME = Path(__file__).resolve().parents[1]  # holds eval/, leaderboard/ and the built-in problem
PROBLEM_MODULES = frozenset({"task", "reference", "utils", "eval"})  # the runner brings its own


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
