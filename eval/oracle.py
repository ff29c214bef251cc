"""A problem as the judge sees it: the source of inputs and of verdicts, with whatever its optional hooks add."""

import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from eval.device import free_bytes
from eval.errors import CaseError, ConfigError
from eval.packing import NotPlain, Packed, duplicate, pack
from eval.problem import Problem, make_importable
from eval.suite import Case, find_config

STRESS_PREFIX = "stress:"


@dataclass(frozen=True)
class Verdict:
    contest_ok: bool  # by the problem's own rule
    strict_ok: bool  # by the stricter rule of its hooks, if it has one
    error: float | None
    message: str

    @property
    def ok(self) -> bool:
        return self.contest_ok and self.strict_ok


@dataclass(frozen=True)
class Input:
    """The judge's own copy of one input."""

    seed: int
    data: Any
    packed: Packed
    check: Callable[[Any], Verdict]
    work: tuple[int, int] | None  # the bytes that a call must move, and its floating-point operations


class Oracle:
    def __init__(self, problem: Problem, device: torch.device, rounding: str | None) -> None:
        self.problem, self.device = problem, device
        make_importable(problem)
        try:
            modules = {name: import_module(name) for name in ("task", "reference", "hooks") if name in problem.modules}
        except Exception as error:
            raise ConfigError(f"the problem {problem.folder.name} cannot be imported: {_brief(error)}") from None
        self.hooks = modules.get("hooks")
        self.name: str = self.hook("NAME", problem.folder.name)
        found = vars(modules["task"]) | vars(modules["reference"])
        for name in ("generate_input", "check_implementation"):
            if not callable(found.get(name)):
                raise ConfigError(
                    f"the problem {self.name} has no {name} in reference.py, so the harness cannot run it"
                )
        self.generate_input, self.check_implementation = found["generate_input"], found["check_implementation"]
        self.parameters = inspect.signature(self.generate_input).parameters
        self.read_only: bool = self.hook("INPUTS_ARE_READ_ONLY", False)
        self.stress = {STRESS_PREFIX + name: entry for name, entry in self.hook("STRESS", {}).items()}
        self.roundings: list[str] = list(self.hook("ROUNDINGS", ()))
        if rounding is not None and rounding not in self.roundings:
            choices = f"choose from {', '.join(self.roundings)}" if self.roundings else "it has no rounding rules"
            raise ConfigError(f"the problem {self.name} does not know --rounding {rounding}: {choices}")
        self.rounding = rounding or next(iter(self.roundings), "")

    def hook(self, name: str, default: Any = None) -> Any:
        return getattr(self.hooks, name, default)

    def find_suite(self, name: str | None) -> Path:
        if name is None and (choose := self.hook("default_suite")):
            name = choose(self.device.type)
        if name is None and not self.problem.task_file.exists():
            raise ConfigError(f"the problem {self.name} has no task.yml, so it needs --suite FILE")
        return find_config("suite", name, [self.problem.folder / "configs"]) if name else self.problem.task_file

    @property
    def stress_cases(self) -> list[Case]:
        return [Case(name, "stress", spec) for name, (spec, _) in self.stress.items()]

    @property
    def libraries(self) -> set[str]:
        """The installed packages that the problem's own modules use."""
        values = [value for name in self.problem.modules for value in vars(sys.modules.get(name, sys)).values()]
        homes = (v.__name__ if isinstance(v, ModuleType) else getattr(v, "__module__", None) for v in values)
        packages = {home.partition(".")[0] for home in homes if isinstance(home, str)}
        return packages - sys.stdlib_module_names - self.problem.modules.keys() | {"torch", *self.hook("LIBRARIES", ())}

    def admit(self, case: Case, fit: bool = True) -> Case:
        """The case with its keys spelt as `generate_input` does, if it is possible and, where asked, fits in memory."""
        named = [p for p in self.parameters.values() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        keys = [p.name for p in named if p.name != "device" or p.default is p.empty]
        spelling = {key.lower(): key for key in keys}
        spec = {key if key in keys else spelling.get(key.strip().lower(), key): v for key, v in case.spec.items()}
        if case.inline and "seed" in keys:
            spec.setdefault("seed", 0)
        takes_any = len(named) < len(self.parameters)
        faults = [f"the key {key!r} is unknown" for key in spec if key not in keys and not takes_any]
        faults += [f"the key {p.name!r} is missing" for p in named if p.name not in spec and p.default is p.empty]
        faults += ["the seed is not a whole number"] * (type(spec.get("seed", 0)) is not int)
        if faults:
            raise CaseError(f"case {case.name}: {' and '.join(faults)}; a case has {', '.join(keys)}")
        try:
            self.hook("validate", lambda spec: None)(spec)
        except ValueError as error:
            raise CaseError(f"case {case.name}: {error}") from None
        if fit and (memory_bytes := self.hook("memory_bytes")):
            inputs, checking = memory_bytes(spec)
            needed = inputs * (3 if self.device.type == "cuda" else 2) + checking  # the judge's copy, and the shared
            if needed > (free := free_bytes(self.device)):
                raise CaseError(
                    f"case {case.name} needs about {needed / 1e9:,.1f} GB of memory, "
                    f"and {self.device} has {free / 1e9:,.1f} GB free"
                )
        return replace(case, spec=spec)

    def generate(self, case: Case, seed: int) -> Input:
        """Raises ConfigError if the problem fails to, since no submission is to blame for that."""
        arguments = case.spec | ({"seed": seed} if "seed" in case.spec or "seed" in self.parameters else {})
        if "device" in self.parameters:
            arguments.setdefault("device", self.device)
        torch.manual_seed(seed % 2**63)  # some problems draw part of their input from the global generator
        try:
            data = self.generate_input(**arguments)
            if case.role == "stress":
                data = self.stress[case.name][1](data)
            packed = pack(data)
        except NotPlain as error:
            raise ConfigError(
                f"the input of {self.name} holds {error}; only tensors and plain containers can be shared"
            ) from None
        except Exception as error:
            if self.device.type == "cpu" and "cuda" in str(error).lower():
                raise ConfigError(f"{self.name} makes its inputs on a GPU, and this run is on the CPU") from None
            raise ConfigError(f"case {case.name}: generate_input of {self.name} failed: {_brief(error)}") from None
        devices = {tensor.device for _, tensor in packed.tensors}
        if self.device not in devices or not devices <= {self.device, torch.device("cpu")}:
            where = ", ".join(sorted(map(str, devices))) or "no device"
            raise ConfigError(
                f"{self.name} makes its inputs on {where}, but this run is on {self.device}; see --device"
            )
        work = self.hook("work", lambda data: None)(data)
        return Input(seed, data, packed, self.checker(data, packed, case, self.rounding), work)

    def checker(self, data: Any, packed: Packed, case: Case, rounding: str) -> Callable[[Any], Verdict]:
        if make := self.hook("checker"):
            check = make(data, rounding, case.role == "stress")
            return lambda output: Verdict(*check(output))

        def check_on_copy(output: Any) -> Verdict:
            try:  # many references write into their input
                result = self.check_implementation(duplicate(packed, self.device), output)
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                return Verdict(False, True, None, f"the problem's check could not take the output: {_brief(error)}")
            ok, message = result if isinstance(result, tuple) else (result is True or result in ("", None, []), result)
            return Verdict(bool(ok), True, None, "" if message in (None, True) else str(message))

        return check_on_copy


def _brief(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error).strip():.400} ({Path(frame.filename).name}, line {frame.lineno})"
