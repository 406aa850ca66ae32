"""The files of a model or PEFT adapter, in a local directory or at one commit on the Hub."""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import disable_progress_bars
from safetensors import safe_open
from safetensors.torch import load_file

from geomhooks.core.errors import GeometryError, summarize_error
from geomhooks.models.tokenizer import serialize_tokenizer

CONFIG_FILE, ADAPTER_CONFIG_FILE = "config.json", "adapter_config.json"
# In transformers' order of precedence. Saving into a used directory can leave both.
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
_PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# Without any of these, transformers would build a tokenizer with an empty vocabulary.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")


class Repository:
    """Downloads files on demand.

    The commit's file list decides whether a file exists, so a failed download is always an error.

    Attributes:
        source: The Hub name or the local path.
        directory: The local directory, or the commit's snapshot in the Hub cache.
        commit: The Hub commit that every file comes from, or None for a local directory.
    """

    def __init__(self, source: str, revision: str | None) -> None:
        self.source, self.directory = source, Path(source)
        self.commit: str | None = None
        self._hub_files: list[str] = []
        if not self.directory.is_dir():
            patterns = [CONFIG_FILE, ADAPTER_CONFIG_FILE]
            with self._wrap_fetch_errors(CONFIG_FILE), disable_progress_bars():
                snapshot = hub.snapshot_download(source, revision=revision, allow_patterns=patterns)
                self.directory, self.commit = Path(snapshot), Path(snapshot).name
                self._hub_files = _list_hub_files(source, self.commit)

    def has_file(self, name: str) -> bool:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise GeometryError(
                f"Can't read {self.source!r}: it refers to {name!r}, outside its directory."
            )
        return name in self._hub_files or (self.directory / name).is_file()

    def fetch_file(self, name: str) -> Path:
        """Returns the file's local path, downloading it if necessary."""
        if not self.has_file(name):
            raise GeometryError(
                f"{self.source} has no {name}. geomhooks reads Hugging Face checkpoints in "
                "safetensors; for another format, load the model in Python and call from_hf."
            )
        if not (self.directory / name).is_file():
            with self._wrap_fetch_errors(name):
                hub.hf_hub_download(self.source, name, revision=self.commit)
        return self.directory / name

    def parse_file[T](self, name: str, parse: Callable[[str], T]) -> T:
        """Fetches the file and calls `parse` on its path."""
        path = self.fetch_file(name)
        try:
            return parse(str(path))
        except Exception as error:  # The tokenizers library raises nothing more specific.
            raise GeometryError(
                f"{name} of {self.source} is damaged: {summarize_error(error)}"
            ) from error

    def read_json(self, name: str) -> dict[str, Any]:
        return self.parse_file(name, lambda path: json.loads(Path(path).read_text("utf-8")))

    def open_safetensors(self, name: str) -> Any:
        return self.parse_file(name, lambda path: safe_open(path, "pt"))

    def list_tensors(self, name: str) -> list[str] | None:
        """Returns the names in a safetensors file's header, or None if that is unavailable."""
        if not self.has_file(name):
            return None
        if (self.directory / name).is_file():
            return self.open_safetensors(name).keys()
        if hub.is_offline_mode():
            return None
        with self._wrap_fetch_errors(name):
            header = hub.HfApi().parse_safetensors_file_metadata(
                self.source, name, revision=self.commit
            )
        return list(header.tensors)

    def find_weights(
        self, names: Sequence[str] = _WEIGHT_FILES, pickle_names: Sequence[str] = _PICKLE_FILES
    ) -> str:
        """Returns the first existing file of `names`, or else `names[0]`. Rejects pickles."""
        name = next(filter(self.has_file, [*names, *pickle_names]), names[0])
        if name in pickle_names:
            raise GeometryError(
                f"{self.source} has its weights only as {name}. That is a pickle, which can run "
                "code, so geomhooks does not open it. If you trust it, load it in Python, and use "
                "that model or the safetensors that its save_pretrained(directory) writes."
            )
        return name

    def load_tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(
            self.source, revision=self.commit, trust_remote_code=False
        )

    @contextmanager
    def _wrap_fetch_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub client and its HTTP library have their own types.
            raise GeometryError(
                f"Can't fetch {name} of {self.source!r}: {_describe_fetch_error(error)}"
            ) from error


def _list_hub_files(source: str, commit: str) -> list[str]:
    try:
        return [file.path for file in hub.get_cached_repo_tree(source, revision=commit)]
    except hub_errors.CachedRepoTreeNotFoundError:
        # `snapshot_download` could not fetch or store the list. In offline mode, the repository
        # consists of the cached files, as it does for `from_pretrained`.
        return [] if hub.is_offline_mode() else hub.HfApi().list_repo_files(source, revision=commit)


def _describe_fetch_error(error: BaseException) -> str:
    """Returns the cause and a remedy."""
    if isinstance(error, hub_errors.LocalEntryNotFoundError):
        error = error.__cause__ or error  # A cache miss is the consequence of the network error.
    cause = " ".join(str(error).split())[:500]  # The first line may have only the status code.
    if isinstance(error, hub_errors.GatedRepoError):
        return (
            f"{cause} The repository is gated: request access on its Hub page, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    return (
        f"{cause or type(error).__name__} Check the name, your access and the network, or pass a "
        "local directory. To read only cached files, set HF_HUB_OFFLINE=1."
    )


class Adapter:
    """A saved PEFT adapter, read without importing peft.

    Attributes:
        task_type: PEFT's name for the task, such as "SEQ_CLS".
        tensors: The adapter's tensors, by their names in the base model.
        base: The base model's repository.
    """

    def __init__(self, repository: Repository) -> None:
        config = repository.read_json(ADAPTER_CONFIG_FILE)
        self.task_type = config.get("task_type")
        weights_file = repository.find_weights(["adapter_model.safetensors"], ["adapter_model.bin"])
        self.tensors = {
            name.removeprefix("base_model.model."): tensor
            for name, tensor in repository.parse_file(weights_file, load_file).items()
        }
        if repository.commit is None and any(map(repository.has_file, _WEIGHT_FILES)):
            self.base = repository  # The adapter was saved into the model's directory.
        elif base_name := config.get("base_model_name_or_path"):
            self.base = Repository(base_name, config.get("revision"))
        else:
            raise GeometryError(
                f"{repository.source} is a PEFT adapter that does not name its base model. Set "
                f"base_model_name_or_path in its {ADAPTER_CONFIG_FILE}."
            )


class StoredTokenizer:
    """A callable that lazily loads a tokenizer and returns it serialized, or None.

    Many classifiers have no tokenizer.json, and converting their tokenizer takes seconds.

    Args:
        sources: The `(source, commit)` of each repository to try, in order.
    """

    def __init__(self, sources: Sequence[tuple[str, str | None]]) -> None:
        self._sources = sources

    def __call__(self) -> str | None:
        return self._tokenizer_json

    @cached_property
    def _tokenizer_json(self) -> str | None:
        try:
            for source, commit in self._sources:
                repository = Repository(source, commit)
                for name in filter(repository.has_file, _TOKENIZER_FILES):
                    repository.fetch_file(name)  # transformers would ignore a failed download.
                    return serialize_tokenizer(repository.load_tokenizer())
        except Exception as error:  # Each tokenizer format has its own exception types.
            warnings.warn(
                f"Can't load the tokenizer of {source!r} ({summarize_error(error)}), so tokens are "
                "shown by ID. Use MultiObjectiveGeometry.from_hf(model, tokenizer).",
                stacklevel=1,
            )
        return None
