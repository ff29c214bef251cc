"""Where a module binds and uses each name, by Python's scoping rules, with positions in its UTF-8 text."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

Span = tuple[int, int]
ImportNode = ast.Import | ast.ImportFrom


@dataclass(eq=False)
class Scope:
    kind: str  # module, class, function or comprehension
    parent: "Scope | None" = None
    bindings: Counter[str] = field(default_factory=Counter)
    bound_after: dict[str, int] = field(default_factory=dict)  # the last line of a name's first binding statement
    declared: dict[str, type[ast.stmt]] = field(default_factory=dict)  # ast.Global or ast.Nonlocal

    def chain(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    @property
    def runs_at_import(self) -> bool:
        return all(scope.kind != "function" for scope in self.chain())

    def owner(self, name: str, line: int | None = None) -> "Scope":
        """The scope that holds `name` as seen from here: the module's, if no other does.

        A class body that reads a name on `line`, before it has bound it, sees the one outside.
        """
        *inner, module = self.chain()
        for scope in inner:
            if scope.kind == "class" and (scope is not self or (line and line <= scope.bound_after.get(name, 0))):
                continue
            if scope.declared.get(name) is ast.Global:
                break
            if name in scope.bindings and name not in scope.declared:
                return scope
        return module


@dataclass(frozen=True)
class Use:
    """One appearance of a name, with the attributes that follow it: `a` in `a.b.c` has the nodes of `b` and `c`."""

    name: str
    span: Span
    line: int
    scope: Scope
    is_read: bool = False
    attributes: tuple[ast.Attribute, ...] = ()


@dataclass(frozen=True)
class ImportStatement:
    node: ImportNode
    scope: Scope
    for_typing: bool  # under `if TYPE_CHECKING`, so it never runs


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


class Names(ast.NodeVisitor):
    """The result of one pass over a module: its scope, uses of names, imports and evaluated annotations."""

    def __init__(self, text: str, tree: ast.Module) -> None:
        self.text = text.encode()
        self.top = Scope("module")
        self.uses: list[Use] = []
        self.imports: list[ImportStatement] = []
        self.annotations: list[ast.expr] = []
        self.spellings: set[str] = set()
        self._line_starts = [0, *accumulate(len(line) + 1 for line in self.text.split(b"\n"))]
        self._scope = self.top
        self._statement_end = 0
        self._for_typing = False
        self.visit(tree)

    def span(self, node: Any) -> Span:
        starts = self._line_starts
        return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset

    def visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.stmt):
            self._statement_end = node.end_lineno or 0
        super().visit(node)

    def _visit_all(self, *nodes: ast.AST | None) -> None:
        for node in filter(None, nodes):
            self.visit(node)

    @contextmanager
    def _inside(self, scope: Scope) -> Iterator[None]:
        outer, self._scope = self._scope, scope
        yield
        self._scope = outer

    def _bind(self, name: str) -> None:
        scope = self._scope.owner(name) if name in self._scope.declared else self._scope
        scope.bindings[name] += 1
        scope.bound_after.setdefault(name, self._statement_end)
        self.spellings.add(name)

    def _use_in(self, node: Any, name: str, pattern: bytes) -> None:
        """Record a name that the tree holds as a bare string, which `pattern` finds in the node's text."""
        found = re.compile(pattern % b"(%b)" % name.encode()).search(self.text, *self.span(node))
        self.uses.append(Use(name, found.span(1) if found else (0, 0), node.lineno, self._scope))

    def _bind_in(self, node: ast.AST, name: str | None, pattern: bytes) -> None:
        if name:
            self._bind(name)
            self._use_in(node, name, pattern)

    def visit_Name(self, node: ast.Name, attributes: tuple[ast.Attribute, ...] = ()) -> None:
        is_read = isinstance(node.ctx, ast.Load)
        if not is_read:
            self._bind(node.id)
        self.spellings.add(node.id)
        self.uses.append(Use(node.id, self.span(node), node.lineno, self._scope, is_read, attributes))

    def visit_Attribute(self, node: ast.Attribute) -> None:
        chain = [node]
        while isinstance(chain[0].value, ast.Attribute):
            chain.insert(0, chain[0].value)
        if isinstance(root := chain[0].value, ast.Name):
            self.visit_Name(root, tuple(chain))
        else:
            self.visit(root)

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        self.visit(node.value)
        with self._inside(next(scope for scope in self._scope.chain() if scope.kind != "comprehension")):
            self.visit(node.target)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        if self._scope.kind != "function":
            self.annotations.append(node.annotation)
        is_bare_field = self._scope.kind == "class" and node.value is None
        self._visit_all(None if is_bare_field else node.target, node.annotation, node.value)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> None:
        spec = node.args
        parameters = [*spec.posonlyargs, *spec.args, *spec.kwonlyargs, *filter(None, (spec.vararg, spec.kwarg))]
        self._visit_all(*spec.defaults, *spec.kw_defaults)
        if not isinstance(node, ast.Lambda):
            annotations = list(filter(None, [*(parameter.annotation for parameter in parameters), node.returns]))
            self.annotations += annotations
            self._visit_all(*node.decorator_list, *annotations)
            self._bind_in(node, node.name, rb"def\s+%b")
        with self._inside(Scope("function", self._scope)):
            for parameter in parameters:
                self._bind(parameter.arg)
            self._visit_all(*(node.body if isinstance(node.body, list) else [node.body]))

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        self._visit_all(*node.decorator_list, *node.bases, *node.keywords)
        self._bind_in(node, node.name, rb"class\s+%b")
        with self._inside(Scope("class", self._scope)):
            self._visit_all(*node.body)

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> None:
        first, *rest = node.generators
        self.visit(first.iter)
        with self._inside(Scope("comprehension", self._scope)):
            results = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
            self._visit_all(first.target, *first.ifs, *rest, *results)

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        for name in node.names:
            self._scope.declared[name] = type(node)
            self._use_in(node, name, rb"[\s,]%b\b")

    visit_Nonlocal = visit_Global

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> None:
        self._bind_in(node, node.name, rb"\bas\s+%b")
        self.generic_visit(node)

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar | ast.MatchMapping) -> None:
        self._bind_in(node, node.rest if isinstance(node, ast.MatchMapping) else node.name, rb"%b\W*\Z")
        self.generic_visit(node)

    visit_MatchStar = visit_MatchMapping = visit_MatchAs

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        outer = self._for_typing
        self._for_typing = outer or ast.unparse(node.test).endswith("TYPE_CHECKING")
        self._visit_all(*node.body)
        self._for_typing = outer
        self._visit_all(*node.orelse)

    def visit_Import(self, node: ImportNode) -> None:
        self.imports.append(ImportStatement(node, self._scope, self._for_typing))
        for alias in node.names:
            self._bind(bound_name(alias))

    visit_ImportFrom = visit_Import
