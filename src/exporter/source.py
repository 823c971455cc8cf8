"""Where a checkpoint's files come from: a folder, or a hub repository that is fetched as it is needed."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from glob import escape
from pathlib import Path
from typing import IO, Any

from mobius.components.errors import MobiusError, Problem, Refused
from mobius.exporter.jsonfile import read_object

CONFIG = "config.json"

# What a folder without a usable checkpoint holds instead.
_OTHER_FORMATS = {
    r"adapter_config\.json": Problem(
        "holds only a PEFT adapter", "Merge it into its base model with peft's merge_and_unload(), and export that."
    ),
    r".*\.gguf": Problem("holds GGUF weights", "Export the safetensors checkpoint that the GGUF file was made from."),
    r"(pytorch_model|model|consolidated).*\.(bin|pt|pth|ckpt)": Problem(
        "holds only pickled weights, which can run code when they are read",
        "If you trust them, load the model in transformers and save_pretrained() it, which writes safetensors.",
    ),
    r".*\.onnx": Problem("holds an ONNX model", "Pass the Hugging Face checkpoint that it was exported from."),
}


@dataclass(frozen=True)
class Source:
    """`folder` holds the files that are on this machine; `commit` is set for a hub repository."""

    name: str
    folder: Path
    commit: str | None = None

    @staticmethod
    def locate(model: str | os.PathLike[str], revision: str | None = None) -> "Source":
        """For a hub id, this fetches config.json and nothing else."""
        name, path = os.fspath(model), Path(model).expanduser()
        if name and path.is_dir():
            if revision:
                raise Refused(Problem(f"--revision applies to a hub id, but {name} is a folder.", "Leave it out."))
            return Source(str(path.resolve()), path.resolve())
        if path.is_file():
            kind = "a GGUF file" if path.suffix == ".gguf" else "a file"
            raise Refused(
                Problem(f"{name} is {kind}.", "Pass a folder that holds config.json and safetensors weights.")
            )
        if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII):
            raise MobiusError(Problem(f"There is no folder {name}.", "Check the path, or pass a Hugging Face id."))
        folder = _download(name, revision, [CONFIG])
        return Source(name, folder, folder.name)

    def fetch(self, names: Sequence[str]) -> None:
        """Make those of the files that exist appear in `folder`."""
        missing = [name for name in names if not self.has(name)]
        if self.commit and missing:
            _download(self.name, self.commit, missing)

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def config(self) -> dict[str, Any]:
        if not self.has(CONFIG):
            raise self.lacks(CONFIG)
        return read_object(self.folder / CONFIG)

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_object(self.folder / name) if self.has(name) else {}

    @contextmanager
    def peek(self, name: str) -> Iterator[IO[bytes]]:
        """Open a file without downloading it. Raises FileNotFoundError if there is none."""
        if self.has(name):
            with (self.folder / name).open("rb") as file:
                yield file
        elif self.commit:
            from huggingface_hub import HfFileSystem

            remote = f"{self.name}@{self.commit}/{name}"
            with _hub_errors(self.name), HfFileSystem().open(remote, block_size=1 << 18) as file:
                yield file
        else:
            raise FileNotFoundError(name)

    def lacks(self, what: str) -> Refused:
        """The refusal for a missing part, which says what is there instead."""
        if self.commit:
            from huggingface_hub import list_repo_files

            with _hub_errors(self.name):
                names = list_repo_files(self.name, revision=self.commit)
        else:
            names = [path.name for path in self.folder.iterdir()]
        for pattern, found in _OTHER_FORMATS.items():
            if any(re.fullmatch(pattern, name) for name in names):
                return Refused(Problem(f"{self.name} has no {what}: it {found.cause}.", found.fix))
        return Refused(Problem(f"{self.name} has no {what}.", "Pass a checkpoint as save_pretrained() writes it."))


def _download(repository: str, revision: str | None, names: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _hub_errors(repository):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(map(escape, names))))


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        fix = f"Accept its terms at https://huggingface.co/{repository}, then run `hf auth login`."
        raise MobiusError(Problem(f"{repository} is a gated model.", fix)) from None
    except errors.RevisionNotFoundError:
        raise MobiusError(Problem(f"{repository} has no such revision.", "Check --revision.")) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = f"{repository} is neither a folder nor a model that Hugging Face shows you."
        raise MobiusError(Problem(cause, "Check the spelling. For a private model, run `hf auth login`.")) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, errors.OfflineModeIsEnabled) as error:
        cause = f"{repository} is not a folder, and Hugging Face did not deliver it: {str(error).splitlines()[0]}"
        raise MobiusError(Problem(cause, "Check the network and HF_HUB_OFFLINE, or pass a local folder.")) from None
