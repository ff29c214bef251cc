"""A bundle: the directives, the chosen flags, then each module that the target GPU needs."""

import os
import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from leaderboard.bundling import rules
from leaderboard.bundling.condense import condense
from leaderboard.bundling.join import join
from leaderboard.bundling.prune import prune
from leaderboard.contest import DEFAULT_GPU, DEFAULT_LEADERBOARD, is_same_gpu
from leaderboard.errors import BoardError
from leaderboard.imports import HOME, LIBRARY, Finder, Module
from leaderboard.sources import FLAG_NAME, environment_without_flags
from leaderboard.table import TABLE_FLAG, TABLE_FORMAT, Table, reads_tables, table_in_use

BACKENDS = ("hopper", "portable", "cpu")
CODE_BUDGET_BYTES = 97_000  # of 100 KB; headings, flags and a table take the rest
_DIRECTIVE = re.compile(r"^(?:#|//)!POPCORN\b[ \t]*(\S*)[ \t]*(.*)\n?", re.MULTILINE)
_REFUSED = 3
_IMPORT_ENTRY = f"""
import runpy, sys
sys.path[:1] = sys.argv[2:]
try:
    runpy.run_path(sys.argv[1])
except ValueError as error:
    print(error)
    sys.exit({_REFUSED})
"""


@dataclass(frozen=True)
class Bundle:
    text: str
    leaderboard: str
    gpu: str
    flags: dict[str, str]
    modules: list[Module]
    warnings: list[str]

    @property
    def summary(self) -> str:
        files = ", ".join(module.label for module in self.modules)
        return f"{len(self.text.encode()):,} bytes for {self.leaderboard} on {self.gpu}, from {files}"


def make_bundle(submission: Path, flags: Mapping[str, str], leaderboard: str | None, gpu: str | None) -> Bundle:
    """`leaderboard` and `gpu` default to the submission's own directives, then to the contest's."""
    finder = Finder(submission)
    directives = _directives(finder.entry)
    leaderboard = _one_word("leaderboard", leaderboard or directives.get("leaderboard", DEFAULT_LEADERBOARD)).lower()
    gpu = _one_word("gpu", gpu or directives.get("gpu", DEFAULT_GPU))
    sections = prune(join(finder, partial(_is_left_out, backend=_backend(gpu, flags))))
    sections, given_up = condense(sections, CODE_BUDGET_BYTES)
    modules = [module for module, _ in sections]
    for module in modules:
        for path in module.kernel_files():
            raise BoardError(f"cannot bundle {module.label}: the server takes one file, so put {path.name} in a string")

    table = table_in_use(finder.entry.path, flags)
    if (flags or table) and reads_tables(finder.entry.path):
        _check_settings(finder.entry.path, flags)
    parts = [f"#!POPCORN leaderboard {leaderboard}\n#!POPCORN gpu {gpu}"]
    if given_up:
        parts.append(f"# To keep this file small, mxmoe's modules do without: {', '.join(given_up)}.")
    if flags or table:
        parts.append(_flags_section(flags, table))
    parts += [f"# ---- {module.label} ----\n{_DIRECTIVE.sub('', code).strip()}" for module, code in sections]
    text = "\n\n\n".join(parts) + "\n"
    rules.enforce(text, modules)
    try:
        compile(text, "the bundle", "exec", dont_inherit=True)
    except SyntaxError as error:
        raise BoardError(f"the bundle is not valid Python: {error.msg}: {(error.text or '').strip()}") from None
    return Bundle(text, leaderboard, gpu, dict(flags), modules, _warnings(text, flags, table, gpu))


def _directives(entry: Module) -> dict[str, str]:
    found = {}
    for match in _DIRECTIVE.finditer(entry.text):
        key = match[1].lower().removesuffix("s")
        if key not in ("leaderboard", "gpu") or not match[2].strip():
            line = entry.text.count("\n", 0, match.start()) + 1
            raise BoardError(f"{entry.label}, line {line}: expected `#!POPCORN leaderboard NAME` or `... gpu NAME`")
        found[key] = match[2].strip()
    return found


def _one_word(option: str, value: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", value):
        raise BoardError(f"{value!r} is not the name of one {option}; choose one with --{option}")
    return value


def _backend(gpu: str, flags: Mapping[str, str]) -> str:
    if forced := flags.get("MXMOE_BACKEND"):
        if forced not in BACKENDS:
            raise BoardError(f"MXMOE_BACKEND must be {' or '.join(BACKENDS)}, not {forced!r}")
        return forced
    return "cpu" if gpu.upper() == "CPU" else "hopper" if re.search(r"H(100|200|800|20)", gpu.upper()) else "portable"


def _is_left_out(importer: str, imported: str, backend: str) -> bool:
    """mxmoe imports backends and model support inside functions. Of those, a bundle takes one backend,
    and what GPU backends share."""
    package, _, rest = importer.partition(".")
    in_backend = rest.partition(".")[0] in BACKENDS
    taken = [backend] if backend == "cpu" else [backend, "gpu"]
    return package == LIBRARY and not in_backend and imported.partition(".")[2].partition(".")[0] not in taken


def _check_settings(submission: Path, flags: Mapping[str, str]) -> None:
    """The entry refuses a bad flag or table when it is imported. Better here than on the runner, at a cost in quota."""
    command = [sys.executable, "-c", _IMPORT_ENTRY, str(submission), str(submission.parent), str(HOME)]
    done = subprocess.run(command, env=environment_without_flags() | dict(flags), capture_output=True, text=True)
    if done.returncode == _REFUSED:
        raise BoardError(done.stdout.strip())


def _flags_section(flags: Mapping[str, str], table: Table | None) -> str:
    lines = [
        "# ---- flags, built in because the runner sets none ----",
        *["import json"] * bool(table),
        "import os",
        "",
    ]
    lines += [f"os.environ[{name!r}] = {value!r}" for name, value in flags.items() if not table or name != TABLE_FLAG]
    if table:
        head = f"'format': {TABLE_FORMAT}, 'device': {table.device!r}"
        shapes = [f"    {{'spec': {shape.spec!r}, 'flags': {shape.flags!r}}}," for shape in table.shapes]
        lines += [f"os.environ[{TABLE_FLAG!r}] = json.dumps({{{head}, 'shapes': [", *shapes, "]})"]
    return "\n".join(lines)


def _warnings(text: str, flags: Mapping[str, str], table: Table | None, gpu: str) -> list[str]:
    warnings = list(filter(None, [rules.size_warning(text)]))
    for name in sorted(set(FLAG_NAME.findall(text)) & os.environ.keys() - flags.keys()):
        warnings.append(f"{name} is set in this shell but not built in; pass it with --env")
    for name, value in flags.items():
        if name.startswith("AITER_"):
            warnings.append(f"on the runner, {name} also acts on the reference, and is set after aiter's import")
        if name != TABLE_FLAG and os.path.isfile(value):
            warnings.append(f"{name} names a file that the runner will not have")
    if table and gpu.upper() != "CPU" and not is_same_gpu(gpu, table.device):
        warnings.append(f"the built-in table was measured on {table.device}, not {gpu}")
    return warnings
