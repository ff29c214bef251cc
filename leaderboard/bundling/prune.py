"""Drop from joined code the library's definitions that nothing names. The user's own code always stays whole.

This goes by spelling alone, so it errs towards keeping: a local `route` keeps a function `route`.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from leaderboard.bundling.join import Section
from leaderboard.imports import LIBRARY


def prune(sections: list[Section]) -> list[Section]:
    trees = [ast.parse(code) for _, code in sections]
    by_name: dict[str, list[ast.stmt]] = defaultdict(list)
    for (module, _), tree in zip(sections, trees, strict=True):
        if module.name.startswith(f"{LIBRARY}."):
            for name, node in _optional_parts(tree):
                by_name[name].append(node)
    optional = {node for nodes in by_name.values() for node in nodes}

    pending: list[ast.AST] = list(trees)
    while pending:
        part = pending.pop()
        pending += [child for child in ast.iter_child_nodes(part) if child not in optional]
        if isinstance(part, ast.Name):
            pending += by_name.pop(part.id, [])
        elif isinstance(part, ast.Attribute):
            pending += by_name.pop(f".{part.attr}", [])
        elif isinstance(part, ast.Constant) and isinstance(part.value, str):  # as given to getattr
            pending += by_name.pop(f".{part.value}", [])
    unused = {node for nodes in by_name.values() for node in nodes}
    return [
        (module, _without(code, [node for node in ast.walk(tree) if node in unused]))
        for (module, code), tree in zip(sections, trees, strict=True)
    ]


def _optional_parts(tree: ast.Module) -> Iterator[tuple[str, ast.stmt]]:
    """Each definition with the name that reaches it. A method's has a leading dot."""
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(node.targets[0], ast.Name):
            yield node.targets[0].id, node
        # A base class or a framework may call methods that our code never names. A class keeps its first statement.
        if isinstance(node, ast.ClassDef) and all(ast.unparse(base) == "NamedTuple" for base in node.bases):
            for method in node.body[1:]:
                if isinstance(method, ast.FunctionDef) and not method.name.startswith("_"):
                    yield f".{method.name}", method


def _without(code: str, nodes: list[ast.stmt]) -> str:
    """Each node goes with its decorators and the comments above it; a function or class, with the blank lines too."""
    lines = code.split("\n")
    dropped: set[int] = set()
    for node in nodes:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
        while first and lines[first - 1].lstrip().startswith("#"):
            first -= 1
        while first and not lines[first - 1] and not isinstance(node, ast.Assign):
            first -= 1
        dropped.update(range(first, node.end_lineno or 0))
    return "\n".join(line for number, line in enumerate(lines) if number not in dropped)
