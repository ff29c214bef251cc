"""Make the library's code smaller without changing what it does, giving up first what a reader misses least.

The names of definitions and the line structure always stay, and the user's own code is never touched.
"""

import ast
import io
import re
import tokenize
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from keyword import iskeyword
from string import ascii_lowercase

from leaderboard.bundling.join import Edit, Section, apply_edits
from leaderboard.bundling.scopes import Names
from leaderboard.imports import LIBRARY


def condense(sections: list[Section], budget_bytes: int) -> tuple[list[Section], list[str]]:
    """Take as few steps as fit the budget, or all of them. Also returns what was given up."""
    steps: dict[str, Callable[[str], str]] = {
        "spaces for indentation": _indent_with_tabs,
        "type hints": _drop_hints,
        "function docstrings": partial(_drop_docstrings, of=(ast.FunctionDef,)),
        "comments": _drop_comments,
        "other docstrings": partial(_drop_docstrings, of=(ast.ClassDef, ast.Module)),
        "spaces beside operators": _drop_spaces,
        "full names for kernels' variables": _shorten_variables,
    }
    given_up = []
    for loss, step in steps.items():
        if sum(len(code.encode()) for _, code in sections) <= budget_bytes:
            break
        before, sections = sections, [(m, step(c) if m.name.startswith(f"{LIBRARY}.") else c) for m, c in sections]
        given_up += [loss] * (sections != before)
    return sections, given_up


def _indent_with_tabs(code: str) -> str:
    strings = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant | ast.JoinedStr))
    inside_strings = {line for node in strings for line in range(node.lineno, node.end_lineno or 0)}
    return "\n".join(
        line if index in inside_strings else re.sub("^(    )+", lambda indent: "\t" * (len(indent[0]) // 4), line)
        for index, line in enumerate(code.split("\n"))
    )


def _drop_hints(code: str) -> str:
    """A decorator may act on a hint, as Triton's does on `tl.constexpr`. There only those of tensors go."""
    names = Names(code, tree := ast.parse(code))
    edits: list[Edit] = []
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for parameter in (*function.args.args, *function.args.kwonlyargs):
            hint = parameter.annotation
            if hint and (not function.decorator_list or ast.unparse(hint).endswith(".tensor")):
                edits.append((names.span(parameter), parameter.arg))
        if function.returns:
            start, end = names.span(function.returns)
            if names.text.endswith(b" -> ", 0, start):
                edits.append(((start - 4, end), ""))
    return apply_edits(names.text, edits)


def _drop_docstrings(code: str, of: tuple[type[ast.FunctionDef | ast.ClassDef | ast.Module], ...]) -> str:
    owners = (node for node in ast.walk(ast.parse(code)) if isinstance(node, of))
    docstrings = [owner.body[0] for owner in owners if ast.get_docstring(owner) and owner.body[1:]]
    dropped = {line for node in docstrings for line in range(node.lineno - 1, node.end_lineno or 0)}
    return "\n".join(line for index, line in enumerate(code.split("\n")) if index not in dropped)


def _drop_comments(code: str) -> str:
    lines = dict(enumerate(code.split("\n"), start=1))
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    for number, column in (token.start for token in tokens if token.type == tokenize.COMMENT):
        lines[number] = lines[number][:column].rstrip()
        if not lines[number]:
            del lines[number]
    return "\n".join(lines.values())


def _drop_spaces(code: str) -> str:
    lines, strings, gaps = code.split("\n"), 0, []
    for token, following in pairwise(tokenize.generate_tokens(io.StringIO(code).readline)):
        name = tokenize.tok_name[token.type]
        strings += name.endswith("STRING_START") - name.endswith("STRING_END")  # newer Pythons split f-strings up
        beside_bracket = token.string in (",", ")", "]") or following.string in ("(", "[")
        beside_operator = (token.type == tokenize.OP) != (following.type == tokenize.OP) and following.string != "."
        if (
            (beside_bracket or beside_operator)
            and not strings
            and token.string.strip()
            and token.end[0] == following.start[0]
        ):
            gaps.append((token.end[0] - 1, token.end[1], following.start[1]))
    for index, start, end in reversed(gaps):
        lines[index] = lines[index][:start] + lines[index][end:]
    return "\n".join(lines)


def _shorten_variables(code: str) -> str:
    """Within Triton's functions, whose callers name only the arguments in capitals."""
    names = Names(code, tree := ast.parse(code))
    edits: list[Edit] = []
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and any(
            ast.unparse(d).endswith(".jit") for d in function.decorator_list
        ):
            start, end = names.span(function)
            uses = [use for use in names.uses if start <= use.span[0] < end]
            kept = {use.name for use in uses if use.name.isupper() or use.scope.owner(use.name) is names.top}
            places = [(use.span, use.name) for use in uses if use.name not in kept]
            for parameter in function.args.args:
                if parameter.arg not in kept and not parameter.arg.isupper():
                    at = names.span(parameter)[0]
                    places.append(((at, at + len(parameter.arg)), parameter.arg))
            spellings = ("".join(letters) for size in (1, 2) for letters in product(ascii_lowercase, repeat=size))
            free = (name for name in spellings if name not in kept and not iskeyword(name))
            short = {name: next(free) for name, _ in Counter(name for _, name in places).most_common()}
            edits += [(span, short[name]) for span, name in places]
    return apply_edits(names.text, edits)
