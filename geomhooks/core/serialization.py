"""The file format of saved objects: safetensors with JSON fields, a version and a checksum."""

import dataclasses
import json
import os
from importlib.metadata import version
from typing import Any, Self

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from geomhooks.core.basis import GeometryBasis
from geomhooks.core.errors import GeometryError
from geomhooks.core.files import PathLike, require_version, write_atomically

# Version 2 adds the digests of the contexts that a vector was estimated from.
FORMAT_VERSION = 2

State = dict[str, Any]


class Serializable:
    """A mixin that saves and loads an object's state: tensors, and values for `encode_fields`.

    By default the state is the fields of a dataclass. A field that an older file lacks gets its
    default value. The class name and the state's keys are part of the file format.
    """

    def save(self, path: PathLike) -> None:
        """Writes the object, bit for bit, with its basis, its provenance and any tokenizer.

        Contexts are stored as digests, never as text.

        Args:
            path: The safetensors file to write.

        Example:
            >>> from tempfile import TemporaryDirectory
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> with TemporaryDirectory() as directory:
            ...     geometry.save(f"{directory}/geometry.safetensors")
            ...     loaded = RepresentationGeometry.load(f"{directory}/geometry.safetensors")
            >>> loaded.basis == geometry.basis
            True
        """
        state = self._to_state()
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        fields = {name: value for name, value in state.items() if name not in tensors}
        save_tensors(path, type(self).__name__, tensors, fields)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads an object of this class. A vector or a concept is usable without its geometry.

        Args:
            path: A file that `save` wrote. See there for an example.

        Returns:
            The object, on the CPU.
        """
        tensors, fields = load_tensors(path, cls.__name__)
        return cls._from_state(tensors | fields)

    def _to_state(self: Any) -> State:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def _from_state(cls: Any, state: State) -> Any:
        names = state.keys() & {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: state[name] for name in names})


def encode_fields(fields: State) -> str:
    """Encodes JSON values, frozen sets and a `GeometryBasis` under "basis" or "x.basis"."""
    return json.dumps(
        fields, default=lambda x: sorted(x) if isinstance(x, frozenset) else dataclasses.asdict(x)
    )


def decode_fields(text: str | bytes) -> State:
    """The inverse of `encode_fields`, except that every collection becomes a tuple."""
    fields = json.loads(text, object_hook=lambda x: {k: _to_tuples(v) for k, v in x.items()})
    for key in fields:
        if key.rpartition(".")[2] == "basis":
            fields[key] = GeometryBasis(**fields[key])
    return fields


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value


def save_tensors(path: PathLike, kind: str, tensors: dict[str, Tensor], fields: State) -> None:
    """Writes a file atomically. `kind` names the type of its content."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    fields_json = encode_fields(fields)
    header = {"kind": kind, "format_version": FORMAT_VERSION, "written_by": version("geomhooks")}
    metadata = {
        "geomhooks": json.dumps(header),
        "fields": fields_json,
        "checksum": hash_tensors(tensors, fields_json),
    }
    with write_atomically(path) as temporary_path:
        try:
            save_file(tensors, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(f"Can't write {path}: {error}") from error


def load_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], State]:
    """Reads a file's tensors and fields, and validates its version, kind and checksum."""
    try:
        with safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if "geomhooks" not in metadata:
                raise GeometryError(f"Can't load {path}: geomhooks did not write this file.")
            header = json.loads(metadata["geomhooks"])
            require_version(header["format_version"], FORMAT_VERSION, path)
            if header["kind"] != kind:
                raise GeometryError(
                    f"Can't load {path} as {kind}: its kind is {header['kind']}. "
                    f"Call {header['kind']}.load."
                )
            # A memory-mapped tensor would change with the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata["checksum"] != hash_tensors(tensors, metadata["fields"]):
            raise GeometryError(f"Can't load {path}: it is damaged (wrong checksum).")
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise GeometryError(
            f"Can't load {path}: it is truncated, damaged or not safetensors ({error})."
        ) from error
    return tensors, decode_fields(metadata["fields"])


def hash_tensors(tensors: dict[str, Tensor], prefix: str = "") -> str:
    """A hash of `prefix` and of the tensors' names, shapes, dtypes and bytes."""
    digest = xxhash.xxh3_128(prefix.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def hash_array(array: np.ndarray) -> int:
    """A hash of the array's bytes that fits in an int64."""
    return xxhash.xxh3_64_intdigest(array.tobytes()) >> 1
