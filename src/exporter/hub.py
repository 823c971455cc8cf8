"""One commit of a Hugging Face repository, whose files come into the hub cache as they are needed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars, httpx  # type: ignore[attr-defined]

from mobius.components.errors import MobiusError, Problem


@dataclass(frozen=True)
class Repository:
    name: str
    folder: Path  # the snapshot in the cache, which is named after the commit
    files: frozenset[str]

    @staticmethod
    def open(name: str, revision: str | None, first: str) -> "Repository":
        """Pin the commit and fetch one file. Where the hub is out of reach, the cache answers."""
        with _calling(name):
            folder = Path(hf.snapshot_download(name, revision=revision, allow_patterns=[first]))
            return Repository(name, folder, frozenset(_list_files(name, folder)))

    def fetch(self, name: str, progress: bool) -> None:
        with _calling(self.name, progress):
            hf.hf_hub_download(self.name, name, revision=self.folder.name)

    @contextmanager
    def peek(self, name: str) -> Iterator[IO[bytes]]:
        """The file on the hub, of which only the parts that are read are transferred."""
        with _calling(self.name):
            remote = f"{self.name}@{self.folder.name}/{name}"
            with hf.HfFileSystem().open(remote, block_size=1 << 18) as file:
                yield file


def _list_files(name: str, folder: Path) -> list[str]:
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in hf.get_cached_repo_tree(name, revision=folder.name)]
    with suppress(errors.OfflineModeIsEnabled, httpx.TransportError):
        return [file.rfilename for file in hf.model_info(name, revision=folder.name).siblings or []]
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]  # transformers caches no listing


@contextmanager
def _calling(name: str, progress: bool = False) -> Iterator[None]:
    """Keeps the hub's client quiet, and turns whatever it raises into a `MobiusError`."""
    level = hf.logging.get_verbosity()
    if level == logging.WARNING:  # the default; HF_HUB_VERBOSITY=info still shows what the client does
        hf.logging.set_verbosity(logging.ERROR)
    try:
        with nullcontext() if progress else disable_progress_bars():
            yield
    except MobiusError:
        raise
    except Exception as error:  # httpx, Xet, fsspec and the cache each have their own types
        raise MobiusError(_explain(name, error)) from error
    finally:
        hf.logging.set_verbosity(level)


def _explain(name: str, error: Exception) -> Problem:
    match error:
        case errors.GatedRepoError():
            fix = f"Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
            return Problem(f"{name} is a gated model.", fix)
        case errors.RevisionNotFoundError():
            return Problem(f"{name} has no such revision.", "Check --revision.")
        case (
            errors.RepositoryNotFoundError()
            | errors.HFValidationError()
            | errors.HfHubHTTPError(response=httpx.Response(status_code=401))
        ):
            cause = f"{name} is neither a folder nor a model that Hugging Face shows you."
            return Problem(cause, "Check the spelling. For a private model, run `hf auth login`.")
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    fix = "Check the network, HF_HUB_OFFLINE and the hub cache's free space, then try again. Or pass a local folder."
    return Problem(f"Could not get {name} from Hugging Face: {detail}", fix)
