"""The code behind a row: gathered before the run, and kept on the board under its hash."""

import hashlib
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from leaderboard.errors import BoardError
from leaderboard.imports import LIBRARY, Finder, with_parents
from leaderboard.store import write_atomically
from leaderboard.table import default_table

FLAG_NAME = re.compile(r"\b(?:SUBMISSION|MXMOE|AITER)_[A-Z0-9_]+")


@dataclass(frozen=True)
class Sources:
    """Files by their path relative to the submission's folder. `entry` is the submission's."""

    entry: str
    files: Mapping[str, bytes]

    @property
    def hash(self) -> str:
        digest = hashlib.sha256(os.fsencode(self.entry))
        for name, data in sorted(self.files.items()):
            digest.update(b"\0%b\0%d\0%b" % (os.fsencode(name), len(data), data))
        return digest.hexdigest()[:16]

    def flags(self, asked: Mapping[str, str]) -> dict[str, str]:
        """What a row may record of the environment: `asked`, and flags that the code names.

        Only kernel flags count as named, so a submission that reads a token does not publish it.
        """
        named = {name for data in self.files.values() for name in FLAG_NAME.findall(data.decode(errors="replace"))}
        inherited = {name: os.environ[name] for name in sorted(named & os.environ.keys())}
        return inherited | dict(asked)

    def keep(self, board: Path) -> str:
        """Store the files on the board, once however many rows share them; returns the hash."""
        path = _archive_path(board, self.hash)
        if not path.exists():
            buffer = io.BytesIO()
            with zipfile.ZipFile(buffer, "w") as archive:
                archive.comment = os.fsencode(self.entry)
                for name, data in sorted(self.files.items()):
                    archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
            write_atomically(path, buffer.getvalue())
        return self.hash

    def unpack(self, folder: Path) -> Path:
        """Write the files into a new or empty folder; returns the submission's path there."""
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise BoardError(f"{folder} is not an empty folder")
        for name, data in self.files.items():
            write_atomically(folder / name, data)
        return folder / self.entry


def environment_without_flags() -> dict[str, str]:
    """As on a KernelBot runner, which sets none."""
    return {name: value for name, value in os.environ.items() if not FLAG_NAME.match(name)}


def gather(submission: Path) -> Sources:
    """The submission, its table, the modules and kernel files beside it that it uses, and mxmoe."""
    finder = Finder(submission)
    files: dict[str, bytes] = {}
    pending = [finder.entry]
    while pending:
        module = pending.pop()
        if module.label in files:
            continue
        files[module.label] = module.path.read_bytes()
        files |= _read(module.kernel_files(), module.root)
        for name in {parent for child in module.imported_names() for parent in with_parents(child)}:
            if name == LIBRARY:  # it loads backends lazily, so take all of it
                root = finder.root_of(LIBRARY)
                harness = root / LIBRARY / "_harness"  # where a wheel keeps eval/ and its siblings
                files |= _read((p for p in (root / LIBRARY).rglob("*.py") if harness not in p.parents), root)
            elif not name.startswith(f"{LIBRARY}.") and (found := finder.find(name)):
                pending.append(found)
    if (table := default_table(finder.entry.path)).is_file():
        files[table.name] = table.read_bytes()
    return Sources(finder.entry.label, files)


def recover(board: Path, source_hash: str) -> Sources:
    """The files stored under a row's `source`, checked against that hash."""
    if not re.fullmatch("[0-9a-f]+", source_hash):
        raise BoardError("this row has no stored sources")
    path = _archive_path(board, source_hash)
    try:
        with zipfile.ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
            sources = Sources(os.fsdecode(archive.comment), files)
    except FileNotFoundError:
        raise BoardError(f"{path} is missing: copy it from the board that the row is from") from None
    except (zipfile.BadZipFile, zlib.error, OSError) as error:
        raise BoardError(f"{path} is damaged: {error}") from None
    if sources.hash != source_hash or sources.entry not in files or not all(map(_is_inside, files)):
        raise BoardError(f"{path} is damaged: it does not hold the files that its name promises")
    return sources


def _archive_path(board: Path, source_hash: str) -> Path:
    return board / f"sources-{source_hash}.zip"


def _is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def _read(paths: Iterator[Path], root: Path) -> dict[str, bytes]:
    return {p.relative_to(root).as_posix(): p.read_bytes() for p in paths if p.is_file()}
