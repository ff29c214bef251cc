"""A safetensors checkpoint, as one mapping from names to tensors. Files are mapped, not read, and only when needed."""

import json
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

INDEX = "model.safetensors.index.json"


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete, or not in a format that mxmoe reads."""


class Shards(Mapping[str, Tensor]):
    """`path` is a model's folder, its index, or one safetensors file. Tensors are views of the files: copy to keep."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not self.path.exists():
            raise CheckpointError(f"{self.path} does not exist: a checkpoint is a local folder or file")
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self._handles: dict[Path, Any] = {}
        index = self.path / INDEX if self.path.is_dir() else self.path
        if index.suffix == ".json" and index.exists():
            files = _read_json(index).get("weight_map")
            if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
                raise CheckpointError(f"{index} has no weight_map of tensor names to file names")
            paths = {file: self.folder / file for file in set(files.values())}
            self._file_of = {name: paths[file] for name, file in files.items()}
        else:
            self._file_of = {name: file for file in self._files() for name in self._open(file).offset_keys()}

    def config(self) -> dict[str, Any]:
        """The language model's part of config.json, or nothing where there is no such file."""
        config = _read_json(file) if (file := self.folder / "config.json").exists() else {}
        return config.get("text_config", config)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._file_of:
            raise CheckpointError(f"{self.path} has no tensor {name}")
        try:
            return self._open(file := self._file_of[name]).get_tensor(name)
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {name} from {file}: {error}") from None

    def optional(self, name: str) -> Tensor | None:
        return self[name] if name in self._file_of else None

    def _files(self) -> list[Path]:
        """With no index: the files that are there, and those that their numbering promises."""
        if not self.path.is_dir():
            return [self.path]
        files = set(self.path.glob("*.safetensors"))
        if not files:
            raise CheckpointError(f"{self.path} holds no .safetensors file")
        for file in list(files):
            if match := re.fullmatch(r"(.*-)(\d{5})(-of-0*(\d{1,5})\.safetensors)", file.name):
                numbered = [self.path / f"{match[1]}{number:05}{match[3]}" for number in range(int(match[4]) + 1)]
                files.update(numbered[:-1] if numbered[0] in files else numbered[1:])  # writers count from 0 or from 1
        return sorted(files)

    def _open(self, file: Path) -> Any:
        if file not in self._handles:
            if not file.is_file():
                raise CheckpointError(f"the shard {file} is missing")
            try:
                self._handles[file] = safe_open(file, "pt")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{file} is truncated or is not a safetensors file ({error})") from None
        return self._handles[file]


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(f"cannot read {file}: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} must hold a JSON object")
    return content
