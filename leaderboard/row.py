"""One run as a record, and its JSON form.

A stored row must open in every later release. So a field is never renamed or removed, a new one
has a default, and adding one raises `FORMAT`. Times are in microseconds.
"""

import json
import math
import os
import types
import typing
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from typing import Any, TypeVar

FORMAT = 1
GEOMEAN = "geomean"
RANKINGS = {"geom": GEOMEAN, "mean": "mean", "last": "last case"}
ORIGINS = ("measured", "published", "remote")

Record = TypeVar("Record", "Case", "Interval", "Row")


@dataclass(slots=True, kw_only=True)
class Case:
    """The outcome on one shape. A test, or a benchmark that was not timed, has no times."""

    name: str
    spec: dict[str, Any] = field(default_factory=dict)
    passed: bool = True
    message: str = ""
    error: float | None = None  # the worst row's relative L2 error
    samples: int | None = None
    mean_us: float | None = None
    std_us: float | None = None
    best_us: float | None = None
    worst_us: float | None = None
    host_us: float | None = None
    roofline_us: float | None = None
    gb_per_s: float | None = None
    tflop_per_s: float | None = None


@dataclass(slots=True, kw_only=True)
class Interval:
    """One A/B result: the arm's time over the baseline's, with its 95% interval."""

    baseline: str
    arm: str
    case: str  # a benchmark's name, or GEOMEAN
    verdict: str  # faster, slower, no clear difference or failed
    ratio: float | None = None
    low: float | None = None
    high: float | None = None


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


@dataclass(slots=True, kw_only=True)
class Row:
    """A run of one submission over a suite, on one device."""

    id: str = field(default_factory=lambda: os.urandom(6).hex())
    created: str = field(default_factory=_now)
    name: str
    problem: str
    suite: str
    mode: str
    device: str
    origin: str = "measured"  # or "published" elsewhere, or "remote": timed by a KernelBot server
    passed: bool = True
    unranked: str = ""  # why a run that passed takes no rank
    ranking_by: str = "geom"
    reported_us: float | None = None  # a server's score, when it gives no time per shape
    rounding: str = ""
    seed: int | None = None
    source: str = ""  # the hash under which the board keeps the code that ran
    note: str = ""
    flags: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    tests: list[Case] = field(default_factory=list)
    benchmarks: list[Case] = field(default_factory=list)
    intervals: list[Interval] = field(default_factory=list)

    @property
    def time(self) -> datetime:
        return datetime.fromisoformat(self.created)

    @property
    def score_us(self) -> float | None:
        """The time that ranks, or None unless every benchmark has one."""
        return self.reported_us or self._combine([case.mean_us for case in self.benchmarks])

    @property
    def roofline_us(self) -> float | None:
        """The score of a kernel that ran at the hardware's floor on every shape."""
        return self._combine([case.roofline_us for case in self.benchmarks])

    @property
    def why_unranked(self) -> str:
        """Empty for a row that takes a rank."""
        if not (self.passed and all(case.passed for case in self.tests + self.benchmarks)):
            return self.unranked or "failed"
        return self.unranked or ("" if self.score_us else "not timed")

    def _combine(self, times_us: list[float | None]) -> float | None:
        known = [time for time in times_us if time and 0 < time < math.inf]
        if not known or len(known) < len(times_us):
            return None
        if self.ranking_by == "geom":
            return math.exp(sum(map(math.log, known)) / len(known))
        return known[-1] if self.ranking_by == "last" else sum(known) / len(known)


class RowError(ValueError):
    """The text is not a row that this release can read."""


def dumps(row: Row) -> str:
    """The row as JSON. JSON has no NaN or infinity, so such a figure is left out."""

    def known(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {
            key: value
            for key, value in pairs
            if value is not None and (not isinstance(value, float) or math.isfinite(value))
        }

    text = json.dumps({"format": FORMAT, "score_us": row.score_us, **asdict(row, dict_factory=known)}, indent=1) + "\n"
    loads(text)  # never store what cannot be read back
    return text


def loads(text: str | bytes) -> Row:
    """Read a row, checking every field: rows arrive from other machines and other releases."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RowError(f"not JSON ({error})") from None
    if type(fields) is not dict or type(version := fields.pop("format", None)) is not int:
        raise RowError("not a row: it has no format number")
    if version > FORMAT:
        raise RowError(f"format {version} is newer than this release's {FORMAT}; upgrade mxmoe")
    if not {"id", "created"} <= fields.keys():
        raise RowError("the row has no id or no time of creation")
    fields.pop("score_us", None)  # stored for scripts; ranking derives it from the cases
    row = _build(Row, fields)
    row.tests = [_build(Case, case) for case in row.tests]
    row.benchmarks = [_build(Case, case) for case in row.benchmarks]
    row.intervals = [_build(Interval, interval) for interval in row.intervals]
    if row.ranking_by not in RANKINGS or row.origin not in ORIGINS:
        raise RowError(f"unknown ranking_by {row.ranking_by!r} or origin {row.origin!r}")
    if any(type(value) is not str for value in (*row.flags.values(), *row.versions.values())):
        raise RowError("flags and versions must be text")
    try:
        is_time = row.time.tzinfo is not None and 1970 <= row.time.year < 9999
    except ValueError:
        is_time = False
    if not is_time:
        raise RowError(f"created is {row.created!r}, not an ISO time with a zone")
    return row


def _json_types(annotation: Any) -> frozenset[type]:
    is_union = isinstance(annotation, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    found = {typing.get_origin(option) or option for option in options}
    return frozenset(found | {int} if float in found else found)


_FIELD_TYPES = {
    record: {name: _json_types(hint) for name, hint in record.__annotations__.items()}
    for record in (Case, Interval, Row)
}


def _build(record: type[Record], fields: Any) -> Record:
    try:
        built = record(**fields)
    except TypeError as error:
        raise RowError(f"a malformed {record.__name__.lower()} ({error})") from None
    allowed = _FIELD_TYPES[record]
    for name, value in fields.items():
        kind = type(value)
        is_figure = kind is float or (kind is int and name != "seed")
        if kind not in allowed[name] or (is_figure and not 0 <= value < 1e300):
            raise RowError(f"{name} cannot be {value!r:.40}")
    return built
