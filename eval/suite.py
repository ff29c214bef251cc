"""Suites of cases, in the form of KernelBot's task.yml, and the choice of cases from them."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import yaml

from eval.errors import ConfigError
from leaderboard.row import RANKINGS

Role = Literal["test", "stress", "benchmark"]
Spec = dict[str, Any]

KERNELBOT_TIMEOUT_S = 180.0  # what KernelBot allows a mode whose limit is not stated
TIMEOUT_KEYS = {"test": "test_timeout", "benchmark": "benchmark_timeout", "leaderboard": "ranked_timeout"}


@dataclass(frozen=True)
class Case:
    name: str
    role: Role
    spec: Spec
    inline: bool = False  # given on the command line, so only its spec can name it again

    @property
    def selector(self) -> str:
        """What `--case` takes to run this case."""
        return spec_line(self.spec) if self.inline else self.name


@dataclass(frozen=True)
class Suite:
    name: str
    tests: list[Case]
    benchmarks: list[Case]
    ranking_by: str = "last"
    timeouts_s: dict[str, float] = field(default_factory=dict)
    with_stress: bool = True

    def timeout_s(self, mode: str) -> float:
        return self.timeouts_s.get(mode, KERNELBOT_TIMEOUT_S)


def spec_line(spec: Spec) -> str:
    return "; ".join(f"{key}: {value}" for key, value in spec.items())


class _UniqueKeys(yaml.constructor.BaseConstructor):
    """PyYAML would keep the last of two equal keys, and so drop an arm or a list of cases without a word."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        for key, count in Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)).items():
            if count > 1:
                raise yaml.MarkedYAMLError(problem=f"it has the key {key!r} twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


class _Values(_UniqueKeys, yaml.SafeLoader):
    pass


class _Text(_UniqueKeys, yaml.BaseLoader):
    pass


def read_yaml(path: Path, as_text: bool = False) -> dict[str, Any]:
    """A file's top-level mapping, with its keys in lower case. With `as_text`, every scalar stays a string."""
    try:
        content = yaml.load(path.read_bytes(), _Text if as_text else _Values)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
        raise ConfigError(f"{path}{f', line {mark.line + 1}' if mark else ''} is not valid YAML: {cause}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a YAML mapping, not {content!r:.40}")
    return {str(key).strip().lower(): value for key, value in content.items()}


def find_config(what: str, name: str, folders: Iterable[Path]) -> Path:
    """`name` as a file, or else as one of the YAML files in `folders`."""
    if Path(name).is_file():
        return Path(name)
    known = {path.stem.lower(): path for folder in folders for path in sorted(folder.glob("*.yaml"))}
    if name.lower() not in known:
        choices = f", nor one of {', '.join(known)}" if known else ""
        raise ConfigError(f"the {what} {name!r} is not a file{choices}")
    return known[name.lower()]


def load_suite(path: Path) -> Suite:
    content = read_yaml(path)
    tests, benchmarks = (_cases(path, content.get(f"{role}s"), role) for role in ("test", "benchmark"))
    if not tests and not benchmarks:
        raise ConfigError(f"{path} has neither `tests` nor `benchmarks`")
    ranking_by = str(content.get("ranking_by", "last")).strip().lower()
    if ranking_by not in RANKINGS:
        raise ConfigError(f"{path}: ranking_by must be {' or '.join(RANKINGS)}, not {content['ranking_by']!r}")
    timeouts = {mode: content[key] for mode, key in TIMEOUT_KEYS.items() if key in content}
    for mode, seconds in timeouts.items():
        if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
            raise ConfigError(f"{path}: {TIMEOUT_KEYS[mode]} must be a positive number of seconds, not {seconds!r}")
    return Suite(path.stem, tests, benchmarks, ranking_by, timeouts)


def _cases(path: Path, entries: Any, role: Any) -> list[Case]:
    if not isinstance(entries, list | None):
        raise ConfigError(f"{path}: `{role}s` must be a list of cases, not {entries!r:.40}")
    names = (f"{role[0].upper()}{number}" for number in range(1, len(entries or ()) + 1))
    return [
        Case(name, role, _spec(entry, f"{path}, case {name}")) for name, entry in zip(names, entries or (), strict=True)
    ]


def _spec(entry: Any, where: str) -> Spec:
    if not isinstance(entry, dict) or not entry:
        raise ConfigError(f"{where} must be a mapping of keys to values, not {entry!r:.60}")
    for key, value in entry.items():
        items = value if isinstance(value, list) else [value]
        if not isinstance(key, str) or not all(isinstance(item, int | float | str) for item in items):
            raise ConfigError(f"{where}: {key} must be a number, a word or a list of them, not {value!r:.40}")
    return json.loads(json.dumps(entry))  # YAML anchors may share one mapping between cases


def parse_inline(text: str) -> Spec:
    """`bs: 8; seed: 1`, as KernelBot writes a case; also `bs=8,seed=1` and `{bs: 8, seed: 1}`."""
    body = re.sub(r"\s*[:=]\s*", ": ", text.strip().strip("{}")).replace(";", ",")
    try:
        return _spec(yaml.safe_load(f"{{{body}}}"), f"--case {text!r}")
    except yaml.YAMLError:
        raise ConfigError(f"--case {text!r} is not of the form 'key: value; key: value'") from None


def select(suite: Suite, stress: list[Case], mode: str, asked: Sequence[str]) -> list[Case]:
    """The cases that `mode` runs, or just those `asked` for by name or spec. Only benchmarks are timed."""
    if not asked:
        if not (suite.tests if mode == "test" else suite.benchmarks):
            raise ConfigError(f"the suite {suite.name} has no {'tests' if mode == 'test' else 'benchmarks'} to run")
        checks = suite.tests + stress if mode in ("test", "leaderboard") else []
        return checks + (suite.benchmarks if mode != "test" else [])
    known = {case.name.lower(): case for case in suite.tests + stress + suite.benchmarks}
    chosen: dict[str, Case] = {}
    for text in asked:
        if (case := known.get(text.strip().lower())) is None:
            if not re.search("[:=]", text) or text.lower().startswith("stress:"):
                names = ", ".join(case.name for case in known.values())
                raise ConfigError(f"the suite {suite.name} has no case {text!r}; it has {names}")
            case = Case(f"C{sum(c.inline for c in chosen.values()) + 1}", "benchmark", parse_inline(text), inline=True)
        chosen[case.name] = replace(case, role="test") if (mode, case.role) == ("test", "benchmark") else case
    return list(chosen.values())
