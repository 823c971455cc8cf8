"""Where a checkpoint's files come from: a folder, or a hub repository that is fetched as it is needed."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from mobius.components.errors import MobiusError, Problem, Refused
from mobius.exporter.jsonfile import read_object

if TYPE_CHECKING:
    from mobius.exporter.hub import Repository

CONFIG, INDEX, SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
MERGE_ADAPTER = "Export its base model, from a folder of its own, and pass the adapter's folder with --adapter."

# What a folder without a checkpoint's weights holds instead. The first match counts.
_OTHER_FORMATS = {
    r"adapter_config\.json": Problem("holds only a PEFT adapter", MERGE_ADAPTER),
    r".*-of-\d+\.safetensors": Problem("holds shards without their index", f"Download or copy {INDEX} too."),
    r".*\.gguf": Problem("holds GGUF weights", "Export the safetensors checkpoint that the GGUF file was made from."),
    r"(pytorch_model|model|consolidated).*\.(bin|pt|pth|ckpt)": Problem(
        "holds only pickled weights, which can run code when they are read",
        "If you trust them, load the model in transformers and save_pretrained() it, which writes safetensors.",
    ),
    r".*\.onnx": Problem("holds an ONNX model", "Pass the Hugging Face checkpoint that it was exported from."),
}


@dataclass(frozen=True)
class Source:
    """`folder` holds the files that are on this machine."""

    name: str
    folder: Path
    repository: Repository | None = None
    progress: bool = False

    @staticmethod
    def locate(model: str | os.PathLike[str], revision: str | None = None, progress: bool = True) -> Source:
        """For a hub id, this fetches config.json and nothing else. `progress` is for the weights' download."""
        name = os.fspath(model)
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if name and path.is_dir():
            if revision:
                raise Refused(Problem(f"--revision applies to a hub id, but {name} is a folder.", "Leave it out."))
            return Source(str(path.resolve()), path.resolve())
        if path.is_file():
            cause = f"{name} is {'a GGUF file' if path.suffix == '.gguf' else 'a file'}."
            raise Refused(Problem(cause, "Pass a folder that holds config.json and safetensors weights."))
        if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
            fix = "Check the path, or pass a Hugging Face id such as Qwen/Qwen3-0.6B."
            raise MobiusError(Problem(f"There is no folder {name!r}.", fix))

        from mobius.exporter.hub import Repository  # slow to import

        repository = Repository.open(name, revision or None, CONFIG)
        return Source(name, repository.folder, repository, progress)

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.repository else None

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this file, fetched or not. One that is there but unreadable is refused."""
        if self.repository:
            return name in self.repository.files
        path = self.folder / name
        if path.is_symlink() and not path.exists():
            fix = "Restore its target. To copy a folder out of the hub cache, follow the links: cp -rL."
            raise Refused(Problem(f"{path} is a link to a file that is not there.", fix))
        if path.exists() and not path.is_file():
            raise Refused(Problem(f"{path} is not a regular file.", "Put the file itself in its place."))
        return path.exists()

    def fetch(self, names: Sequence[str]) -> None:
        """Make those of the files that exist appear in `folder`."""
        for name in names:
            if self.repository and self.has(name):
                self.repository.fetch(name, self.progress and name.endswith(".safetensors"))

    def peek(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file without downloading it."""
        path = self.folder / name
        return self.repository.peek(name) if self.repository and not path.exists() else path.open("rb")

    def config(self) -> dict[str, Any]:
        if not self.has(CONFIG):
            raise self.lacks(CONFIG)
        return self.optional_json(CONFIG)

    def optional_json(self, name: str) -> dict[str, Any]:
        self.fetch([name])
        return read_object(self.folder / name) if self.has(name) else {}

    def lacks(self, what: str) -> Refused:
        """The refusal for a missing part, which says what is there instead."""
        names = self.repository.files if self.repository else {path.name for path in self.folder.iterdir()}
        if INDEX not in names and SINGLE not in names:
            for pattern, found in _OTHER_FORMATS.items():
                if any(re.fullmatch(pattern, name) for name in names):
                    return Refused(Problem(f"{self.name} has no {what}: it {found.cause}.", found.fix))
            if not self.repository and (inner := _checkpoints_in(self.folder)):
                kind = "is a model's whole entry in the hub cache" if "snapshots" in names else "holds other folders"
                return Refused(Problem(f"{self.name} has no {what}: it {kind}.", f"Pass {' or '.join(inner[:5])}"))
        return Refused(Problem(f"{self.name} has no {what}.", "Pass a checkpoint as save_pretrained() writes it."))


def _checkpoints_in(folder: Path) -> list[str]:
    """Those of a training run or of the hub cache, the newest first."""
    found = [path.parent for pattern in ("*", "snapshots/*") for path in folder.glob(f"{pattern}/{CONFIG}")]
    return [repr(str(path)) for path in sorted(found, key=lambda path: -path.stat().st_mtime_ns)]
