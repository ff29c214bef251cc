"""The record of an upload whose outcome has not been seen yet. It is what keeps a file from being sent twice."""

import hashlib
import json
import secrets
from dataclasses import dataclass
from pathlib import Path

import click

from leaderboard.errors import BoardError
from leaderboard.store import write_atomically


@dataclass
class Receipt:
    path: Path
    file_name: str  # unique, so that the upload can be found in the user's history when the reply is lost
    number: int | None = None  # the server's id, once known
    is_open: bool = False  # an upload under this name was started, and has not been seen to end

    @classmethod
    def of(cls, *upload: str) -> "Receipt":
        """The open receipt of this upload, or a blank one. It is kept per user, so any working folder finds it."""
        key = hashlib.sha256(json.dumps(upload).encode()).hexdigest()[:24]
        path = Path(click.get_app_dir("mxmoe")) / "uploads" / key
        receipt = cls(path, f"submission-{secrets.randbelow(10**12):012}.py")
        if path.exists():
            name, _, number = path.read_text().partition(" ")
            return cls(path, name or receipt.file_name, int(number) if number.isdecimal() else None, is_open=True)
        return receipt

    def open(self) -> None:
        """Call before sending. Of two commands that race to send the same upload, one fails here."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("x") as file:
                file.write(self.file_name)
        except FileExistsError:
            raise BoardError("another command is uploading this very file; run this one again to follow it") from None
        except OSError as error:
            raise BoardError(f"cannot record the upload in {self.path.parent}: {error.strerror}") from None
        self.is_open = True

    def accept(self, number: int) -> None:
        self.number = number
        write_atomically(self.path, f"{self.file_name} {number}".encode())

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
        self.is_open = False
