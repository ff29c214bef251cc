"""The two ways in which a run goes wrong: by its configuration (exit 2), or by its submission (exit 1)."""

from enum import Enum

import click


class ConfigError(click.ClickException):
    exit_code = 2


class CaseError(ConfigError):
    """A case is malformed or impossible."""


class SubmissionError(click.ClickException):
    """The submission cannot even be loaded, so no case runs and no row is written."""

    exit_code = 1


class Kind(Enum):
    WRONG = "wrong result"
    STRICT = "fails our stricter rule"
    CHEAT = "broke a rule"
    CRASH = "crashed"
    TIMEOUT = "timed out"


class Failure(Exception):
    """The submission failed one call."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(f"{kind.value}: {detail}")
        self.kind, self.detail = kind, detail
