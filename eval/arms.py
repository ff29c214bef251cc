"""The arms of a comparison: versions of a submission, values of flags, or the entries of an experiment file."""

import io
import math
import subprocess
import zipfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from eval import ROOT
from eval.entrant import require_python
from eval.errors import ConfigError
from eval.suite import find_config, read_yaml
from leaderboard.imports import LIBRARY
from leaderboard.sources import recover
from leaderboard.store import find_row

MOST_ARMS = 256


@dataclass(frozen=True)
class Arm:
    name: str
    submission: Path
    flags: dict[str, str]


@dataclass(frozen=True)
class Experiment:
    name: str = ""
    arms: dict[str, dict[str, str]] = field(default_factory=lambda: {"": {}})
    env: dict[str, str] = field(default_factory=dict)
    cases: tuple[str, ...] = ()


def load_experiment(name: str) -> Experiment:
    path = find_config("experiment", name, [ROOT / "configs" / "experiments"])
    content = read_yaml(path, as_text=True)  # `off` and `010` must reach the environment as they are written
    if unknown := content.keys() - {"description", "env", "cases", "arms"}:
        raise ConfigError(
            f"{path}: the key {min(unknown)!r} is unknown; an experiment has description, env, cases and arms"
        )
    arms, cases = content.get("arms"), content.get("cases") or []
    if not isinstance(arms, dict) or not arms:
        raise ConfigError(f"{path}: `arms` must map each arm's name to its flags")
    if not isinstance(cases, list) or not all(isinstance(case, str) for case in cases):
        raise ConfigError(f"{path}: `cases` must be a list of names, such as [B1, B2]")
    flags = {arm: _flags(flags, f"{path}, arm {arm}") for arm, flags in arms.items()}
    return Experiment(path.stem, flags, _flags(content.get("env"), f"{path}, env"), tuple(cases))


def _flags(flags: Any, where: str) -> dict[str, str]:
    flags = flags or {}
    if not isinstance(flags, dict) or not all(k.isidentifier() and isinstance(v, str) for k, v in flags.items()):
        raise ConfigError(f"{where} must map variables to single values, not {flags!r:.60}")
    return flags


def make_arms(versions: list[Arm], experiment: Experiment, grid: Mapping[str, str]) -> list[Arm]:
    """Every version with every arm of the experiment and every point of `grid`, whose values are joined by commas."""
    values = {key: [value.strip() for value in text.split(",")] for key, text in grid.items()}
    count = len(versions) * len(experiment.arms) * math.prod(map(len, values.values()))
    if count < 2:
        raise ConfigError("ab needs two arms or more: give --env KEY=A,B, --vs or --experiment")
    if count > MOST_ARMS:
        raise ConfigError(f"that makes {count:,} arms, and the limit is {MOST_ARMS}")
    if clash := [key for key in values if any(key in flags for flags in experiment.arms.values())]:
        raise ConfigError(f"--env {clash[0]} would override what the experiment's arms differ in")
    arms = []
    seen: Counter[str] = Counter()
    for version, (label, flags), point in product(versions, experiment.arms.items(), product(*values.values())):
        chosen = dict(zip(values, point, strict=True))
        words = [version.name if len(versions) > 1 else "", label]
        words += [f"{key}={value}" for key, value in chosen.items() if len(values[key]) > 1]
        name = " ".join(filter(None, words))
        seen[name] += 1
        asked = version.flags | experiment.env | flags | {key: value for key, value in chosen.items() if value}
        arms.append(replace(version, name=name if seen[name] == 1 else f"{name} #{seen[name]}", flags=asked))
    return arms


def shared_flags(arms: list[Arm]) -> dict[str, str]:
    return {key: value for key, value in arms[0].flags.items() if all(arm.flags.get(key) == value for arm in arms)}


def other_version(reference: str, submission: Path, board: Path, scratch: Path) -> Arm:
    """A file, a row of the board or a git ref. The last two are unpacked in `scratch`, with their own kernels."""
    if row := find_row(board, reference):
        arm = Arm(f"row {row.id}", recover(board, row.source).unpack(scratch / "version"), dict(row.flags))
    elif Path(reference).is_file():
        arm = Arm(reference, Path(reference), {})
    else:
        arm = Arm(reference, _check_out(reference, submission.resolve(), scratch / "version"), {})
    require_python(arm.submission)
    return arm


def _check_out(reference: str, submission: Path, folder: Path) -> Path:
    """The submission's folder as it was at `reference`, and the repository's mxmoe if that lies further up."""

    def git(where: Path, *arguments: str) -> bytes | None:
        try:
            done = subprocess.run(["git", "-C", where, *arguments], capture_output=True)
        except FileNotFoundError:
            return None
        return None if done.returncode else done.stdout

    home = submission.parent
    commit = (git(home, "rev-parse", "--verify", "--end-of-options", f"{reference}^{{commit}}") or b"").decode().strip()
    if not commit:
        raise ConfigError(f"--vs {reference} is no file, no row of the board, and no git ref of {home}")
    top = home / (git(home, "rev-parse", "--show-cdup") or b"").decode().strip()
    for where, part in ((home, "."), (top, LIBRARY)):
        if not (folder / LIBRARY).exists() and (archive := git(where, "archive", "--format=zip", "-0", commit, part)):
            zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    if not (folder / submission.name).is_file():
        raise ConfigError(f"--vs {reference}: that commit has no {submission.name}")
    return folder / submission.name
