"""Work out what each name means across modules, and which modules a submission needs, in which order."""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from leaderboard.bundling.scopes import ImportStatement, Names, Scope, Use, bound_name
from leaderboard.errors import BoardError
from leaderboard.imports import LIBRARY, Finder, Module, with_parents

ENTRY_POINT = "custom_kernel"


class Symbol(NamedTuple):
    """A top-level name. Its `home` is a joined module, or the statement that imports it from outside."""

    home: str
    name: str


Target = Symbol | str  # a string names a joined module or package
LeaveOut = Callable[[str, str], bool]  # whether a module's import, inside a function, of another is left out


@dataclass(eq=False)
class Import:
    """One name of an import statement."""

    statement: ImportStatement
    alias: ast.alias
    source: str  # the module after `import` or `from`
    is_joined: bool
    is_dropped: bool = False  # the bundle does not run it
    is_sole: bool = False  # nothing else binds its name, which can therefore stand for the imported thing itself

    @property
    def name(self) -> str:
        return bound_name(self.alias)

    @property
    def is_from(self) -> bool:
        return isinstance(self.statement.node, ast.ImportFrom)

    @property
    def binds_package(self) -> bool:
        """`import a.b` binds `a`, and has no form that binds it under another name."""
        return not self.is_from and not self.alias.asname and "." in self.source


@dataclass(eq=False)
class Unit:
    """A module, with the meaning of its imports."""

    module: Module
    names: Names
    imports: list[Import] = field(default_factory=list)
    sole: dict[tuple[Scope, str], Import] = field(default_factory=dict)

    def refuse(self, line: int, reason: str) -> BoardError:
        return BoardError(f"cannot bundle {self.module.label}, line {line}: {reason}")


class Reference(NamedTuple):
    """A use that means `symbol`, once its first `depth` attributes are taken as part of the name."""

    use: Use
    depth: int
    symbol: Symbol


def is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


class Linker:
    def __init__(self, finder: Finder, leave_out: LeaveOut) -> None:
        self.finder, self.leave_out = finder, leave_out
        self.entry = finder.entry.name
        self._units: dict[str, Unit] = {}
        self._resolving: set[Symbol] = set()

    def unit(self, name: str) -> Unit:
        if name not in self._units:
            self._units[name] = self._load(name)
        return self._units[name]

    def _load(self, name: str) -> Unit:
        module = self.finder.find(name)
        assert module is not None
        body = [node for node in module.tree.body if name == self.entry or not is_main_block(node)]
        for node in body:
            self._expand_star(module, node)
        unit = Unit(module, Names(module.text, ast.Module(body, [])))
        for statement in unit.names.imports:
            node, scope = statement.node, statement.scope
            for alias in node.names:
                source = module.absolute(node) if isinstance(node, ast.ImportFrom) else alias.name
                unit.imports.append(item := Import(statement, alias, source, self.finder.is_joined(source)))
                # The library's package lists its lazy names under TYPE_CHECKING, and is never joined itself.
                item.is_dropped = item.is_joined and (
                    (statement.for_typing and name != LIBRARY)
                    or (not scope.runs_at_import and self.leave_out(name, source))
                )
        for scope in {item.statement.scope for item in unit.imports}:
            self._mark_sole_imports(unit, scope)
        return unit

    def _mark_sole_imports(self, unit: Unit, scope: Scope) -> None:
        items = [item for item in unit.imports if item.statement.scope is scope and not item.is_dropped]
        for item in items:
            twins = [other for other in items if other.name == item.name and _meaning(other) == _meaning(item)]
            is_entry_point = (unit.module.name, item.name) == (self.entry, ENTRY_POINT)
            if len(twins) == scope.bindings[item.name] and scope.kind != "class" and not is_entry_point:
                item.is_sole = True
                unit.sole[scope, item.name] = item

    def _expand_star(self, module: Module, node: ast.stmt) -> None:
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            source = module.absolute(node)
            if self.finder.is_joined(source) and (found := self.finder.find(source)):
                node.names = []  # so that a circle of such imports ends
                public = [name for name in self.unit(source).names.top.bindings if not name.startswith("_")]
                node.names = [ast.alias(name) for name in _listed_in_all(found) or public]

    def target(self, unit: Unit, item: Import) -> Target:
        """What a joined import fetches."""
        if item.is_from:
            return self._member(item.source, item.alias.name, unit, item.statement.node.lineno)
        if not self.finder.exists(item.source):
            raise unit.refuse(item.statement.node.lineno, f"there is no module {item.source}")
        return item.source if item.alias.asname else item.name

    def is_inlined(self, unit: Unit, item: Import) -> bool:
        """Whether uses of a joined import's name become uses of its target. If not, the import becomes a copy."""
        if not (item.is_joined and item.is_sole):
            return False
        target = self.target(unit, item)
        return isinstance(target, str) or not self._is_rebound(target)

    def _is_rebound(self, symbol: Symbol) -> bool:
        return symbol.home in self._units and self._units[symbol.home].names.top.bindings[symbol.name] > 1

    def meaning(self, unit: Unit, scope: Scope, name: str) -> Target | None:
        """What `name`, held by `scope`, stands for. None for a local variable or a built-in."""
        item = unit.sole.get((scope, name))
        if item and self.is_inlined(unit, item):
            return self.target(unit, item)
        if scope is not unit.names.top or name not in scope.bindings:
            return None
        return Symbol(_meaning(item) if item and not item.is_joined else unit.module.name, name)

    def _member(self, source: str, name: str, user: Unit, line: int) -> Target:
        """What `source.name` is, as seen from a line of `user`."""
        key = Symbol(source, name)
        if key not in self._resolving and self.finder.find(source):
            self._resolving.add(key)
            unit = self.unit(source)
            found = self.meaning(unit, unit.names.top, name)
            self._resolving.remove(key)
            if found:
                return found
        if not self.finder.exists(f"{source}.{name}"):
            raise user.refuse(line, f"{source} does not define {name}")
        return f"{source}.{name}"

    def references(self, unit: Unit) -> Iterator[Reference]:
        for use in unit.names.uses:
            target = self.meaning(unit, use.scope.owner(use.name, use.line if use.is_read else None), use.name)
            depth = 0
            while isinstance(target, str):
                if depth == len(use.attributes):
                    raise unit.refuse(use.line, f"it uses the module {target} as a value; import names from it")
                attribute = use.attributes[depth]
                if not isinstance(attribute.ctx, ast.Load):
                    raise unit.refuse(use.line, f"it assigns to {target}.{attribute.attr}; do that inside {target}")
                target, depth = self._member(target, attribute.attr, unit, use.line), depth + 1
            if target:
                yield Reference(use, depth, target)

    def copies(self, unit: Unit) -> Iterator[tuple[Import, Symbol]]:
        """The joined imports that become assignments, each with what it copies."""
        for item in unit.imports:
            if item.is_joined and not item.is_dropped and not self.is_inlined(unit, item):
                target = self.target(unit, item)
                if isinstance(target, str):
                    reason = f"{item.name} is bound more than once; import names from {target} instead"
                    raise unit.refuse(item.statement.node.lineno, reason)
                yield item, target

    def _needs(self, unit: Unit, at_import: bool) -> Iterator[str]:
        """The modules that `unit` loads or uses, or only those whose names it evaluates while it is imported."""
        used = [(reference.use.scope, reference.symbol) for reference in self.references(unit)]
        used += [(item.statement.scope, symbol) for item, symbol in self.copies(unit)]
        names = []
        for item in [] if at_import else unit.imports:
            if item.is_joined and not item.is_dropped:
                target = self.target(unit, item)
                names += [*with_parents(item.source), target if isinstance(target, str) else target.home]
        names += [symbol.home for scope, symbol in used if scope.runs_at_import or not at_import]
        for name in dict.fromkeys(names):
            if name not in (LIBRARY, unit.module.name) and " " not in name and self.finder.find(name):
                yield name

    def ordered(self) -> list[Unit]:
        """Import order. Imports inside functions count too, and give way where they would close a circle."""
        return [self.unit(name) for name in self._walk(self._walk([self.entry], False), True)]

    def _walk(self, starts: list[str], at_import: bool) -> list[str]:
        done: list[str] = []

        def visit(name: str, path: tuple[str, ...]) -> None:
            if name in path and at_import:
                raise BoardError(f"cannot bundle modules that need each other to load: {' -> '.join((*path, name))}")
            if name not in done and name not in path:
                for need in list(self._needs(self.unit(name), at_import)):
                    visit(need, (*path, name))
                done.append(name)

        for name in starts:
            visit(name, ())
        return done


def _meaning(item: Import) -> str:
    """A statement that is the same for all imports that bind the same thing."""
    if item.is_from:
        return f"from {item.source} import {item.alias.name}"
    return f"import {item.name if item.binds_package else item.source}"


def _listed_in_all(module: Module) -> list[str]:
    for node in module.tree.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return [str(item.value) for item in ast.walk(node.value) if isinstance(item, ast.Constant)]
    return []
