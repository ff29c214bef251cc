"""Join modules into one, as text, so that comments survive and Triton can read its kernels' source.

All top-level names come to share one namespace. A name keeps its spelling unless another module has taken it, and
is then prefixed with its own module's name. Imports between joined modules disappear.
"""

import ast
import re
from collections import defaultdict
from itertools import count

from leaderboard.bundling.link import ENTRY_POINT, Import, LeaveOut, Linker, Symbol, Unit, is_main_block
from leaderboard.bundling.scopes import ImportStatement, Names, Scope, Span
from leaderboard.errors import BoardError
from leaderboard.imports import Finder, Module

Edit = tuple[Span, str]
Section = tuple[Module, str]


def join(finder: Finder, leave_out: LeaveOut) -> list[Section]:
    """Each module that the submission needs, in import order, with its code as it stands in the bundle."""
    linker = Linker(finder, leave_out)
    units = linker.ordered()
    entry_names = linker.unit(linker.entry).names.top.bindings
    if ENTRY_POINT not in entry_names and "*" not in entry_names:
        raise BoardError(f"{finder.entry.label} does not define {ENTRY_POINT}")
    writer = _Writer(linker, _spell(linker, units))
    return [(unit.module, writer.rewrite(unit)) for unit in units if _has_code(unit.module)]


def _has_code(module: Module) -> bool:
    return len(module.tree.body) > (ast.get_docstring(module.tree) is not None)


def _spell(linker: Linker, units: list[Unit]) -> dict[Symbol, str]:
    """A spelling for each symbol that hides no built-in and no other symbol, and that no local variable hides."""
    taken: set[str] = set()
    hidden: set[Symbol] = set()
    priorities: dict[Symbol, tuple[bool, ...]] = {}
    fixed: dict[Symbol, Unit] = {}

    def is_hidden(unit: Unit, scope: Scope, name: str, line: int) -> bool:
        owner = scope.owner(name, line)
        return owner is not unit.names.top and linker.meaning(unit, owner, name) != symbol

    for unit in units:
        top = unit.names.top
        if "*" in top.bindings and len(units) > 1:
            line = next(item.statement.node.lineno for item in unit.imports if item.name == "*")
            raise unit.refuse(line, "`import *` could overwrite the names of other modules; list the names")
        taken |= {use.name for use in unit.names.uses if use.scope.owner(use.name) is top} - top.bindings.keys()
        for use, _, symbol in linker.references(unit):
            if is_hidden(unit, use.scope, symbol.name, use.line if use.is_read else 0):
                hidden.add(symbol)
        for item, symbol in linker.copies(unit):
            if is_hidden(unit, item.statement.scope, symbol.name, 0):
                hidden.add(symbol)
        packages = {item.name for item in unit.imports if item.binds_package and not item.is_joined}
        for name in top.bindings:
            if isinstance(meaning := linker.meaning(unit, top, name), Symbol):
                if name in packages or meaning == (linker.entry, ENTRY_POINT):
                    fixed[meaning] = unit
                priorities[meaning] = (" " not in meaning.home, meaning.home != linker.entry)

    in_use = set().union(*(unit.names.spellings for unit in units))
    spelling = {}
    for symbol in sorted(priorities, key=lambda symbol: (symbol not in fixed, priorities[symbol])):
        name = symbol.name
        if name in taken or symbol in hidden:
            if symbol in fixed:
                raise BoardError(
                    f"cannot bundle {fixed[symbol].module.label}: its {name} clashes with another module's"
                )
            name = _prefixed(symbol, in_use | taken)
        taken.add(name)
        spelling[symbol] = name
    return spelling


def _prefixed(symbol: Symbol, avoid: set[str]) -> str:
    module = re.sub(r"\W", "_", symbol.home.split()[1] if " " in symbol.home else symbol.home.rpartition(".")[2])
    bare = symbol.name.lstrip("_")
    stem = "_" * (bare != symbol.name or module[0].isdigit()) + f"{module.upper() if bare.isupper() else module}_{bare}"
    return next(name for n in count(1) if (name := stem if n == 1 else f"{stem}_{n}") not in avoid)


class _Writer:
    def __init__(self, linker: Linker, spelling: dict[Symbol, str]) -> None:
        self.linker, self.spelling = linker, spelling
        self._imported: set[str] = set()

    def rewrite(self, unit: Unit) -> str:
        names, tree = unit.names, unit.module.tree
        edits: list[Edit] = []
        for use, depth, symbol in self.linker.references(unit):
            if depth or self.spelling[symbol] != use.name:
                if names.text[slice(*use.span)] != use.name.encode():
                    raise unit.refuse(use.line, f"{use.name} needs another name, and is written where none can go")
                end = names.span(use.attributes[depth - 1])[1] if depth else use.span[1]
                edits.append(((use.span[0], end), self.spelling[symbol]))
        statements: dict[ImportStatement, list[Import]] = defaultdict(list)
        for item in unit.imports:
            statements[item.statement].append(item)
        copies = dict(self.linker.copies(unit))
        for statement, items in statements.items():
            if (parts := self._import_parts(unit, items, copies)) is not None:
                edits.append(_replace_statement(unit, statement.node, "; ".join(parts)))
        if unit.module.name != self.linker.entry:
            edits += [_replace_statement(unit, node, "") for node in tree.body if is_main_block(node)]
        code = apply_edits(names.text, edits)
        postpones = any((item.source, item.name) == ("__future__", "annotations") for item in unit.imports)
        return _quote_annotations(code) if postpones else code

    def _import_parts(self, unit: Unit, items: list[Import], copies: dict[Import, Symbol]) -> list[str] | None:
        """The statements that take an import's place, or None if it stays as it is."""
        statement, source = items[0].statement, items[0].source
        if source == "__future__":
            return []
        if items[0].is_dropped and not statement.for_typing:
            return [f'raise ImportError("{source} is not part of this bundle")']
        kept, assignments = [], []
        for item in items:
            meaning = self.linker.meaning(unit, statement.scope.owner(item.name), item.name)
            name = self.spelling[meaning] if isinstance(meaning, Symbol) else item.name
            if item in copies:
                assignments.append(f"{name} = {self.spelling[copies[item]]}")
            elif not item.is_joined:
                alias = ast.unparse(item.alias if name == item.name else ast.alias(item.alias.name, name))
                line = f"{item.source} {alias}"
                if not (item.is_sole and statement.node in unit.module.tree.body):
                    kept.append(alias)
                elif line not in self._imported:
                    self._imported.add(line)
                    kept.append(alias)
        if kept == [ast.unparse(alias) for alias in statement.node.names]:
            return None
        opening = f"from {source} import" if items[0].is_from else "import"
        return [f"{opening} {', '.join(kept)}"] * bool(kept) + assignments


def _quote_annotations(code: str) -> str:
    """What `from __future__ import annotations` does, for one module: the import would reach all of the bundle."""
    names = Names(code, ast.parse(code))
    return apply_edits(names.text, [(names.span(node), repr(ast.unparse(node))) for node in names.annotations])


def _replace_statement(unit: Unit, node: ast.stmt, new: str) -> Edit:
    """With no new text, take out the statement's whole lines, unless that would break the code around it."""
    text = unit.names.text
    start, end = unit.names.span(node)
    line_start = text.rfind(b"\n", 0, start) + 1
    rest = re.compile(rb"[ \t]*(#.*)?(\n|\Z)").match(text, end)
    if new or not rest or text[line_start:start].strip() or _ends_a_block(unit.module.tree, node):
        return (start, end), new or "pass"
    return (line_start, rest.end()), ""


def _ends_a_block(tree: ast.Module, node: ast.stmt) -> bool:
    blocks = (value for parent in ast.walk(tree) if parent is not tree for _, value in ast.iter_fields(parent))
    return any(isinstance(block, list) and block and block[-1] is node for block in blocks)


def apply_edits(text: bytes, edits: list[Edit]) -> str:
    out, position = bytearray(), 0
    for (start, end), new in sorted(edits):
        out += text[position:start] + new.encode()
        position = end
        if not new and out.endswith(b"\n\n") and text[end : end + 1] == b"\n":
            position += 1  # one of the two blank lines that the removed statement kept apart
    return (out + text[position:]).decode().strip("\n")
