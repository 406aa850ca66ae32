"""The cache of transformers: finding it in a call, and storing data with it.

It is found by its type, since its parameter's name depends on the model and the release.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache

# Some models, such as RWKV and xLSTM, pass a state that is not a `Cache` under one of these names.
_STATE_PARAMETERS = (
    "cache",
    "cache_params",
    "past_key_values",
    "state",
    "mems",
    "past_buckets_states",
)
_ROW_DATA_ATTRIBUTE = "geomhooks_row_data"
# What each method of a cache layer does to a `[row, position]` tensor, given its one argument.
_ROW_OPERATIONS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "reorder_cache": lambda data, rows: data[rows.to(data.device)],
    "batch_select_indices": lambda data, rows: data[
        rows.cpu() if isinstance(rows, Tensor) else rows
    ],
    "batch_repeat_interleave": lambda data, count: data.repeat_interleave(count, 0),
    "crop": lambda data, length: data[:, : int(length) or None],
}


def find_cache(arguments: Mapping[str, Any]) -> Cache | None:
    return next((value for value in arguments.values() if isinstance(value, Cache)), None)


def find_output_cache(outputs: Iterable[Any]) -> Cache | None:
    """The first cache that is one of `outputs`, or a field of one."""
    for output in outputs:
        fields = output.values() if isinstance(output, dict) else output
        for value in fields if isinstance(output, dict | tuple) else [output]:
            if isinstance(value, Cache):
                return value
    return None


def find_custom_state(arguments: Mapping[str, Any]) -> str | None:
    """The name of an argument that holds earlier tokens and is not a `Cache`, if there is one."""
    names = (name for name in _STATE_PARAMETERS if arguments.get(name) is not None)
    return next((name for name in names if not isinstance(arguments[name], Cache)), None)


def find_cache_parameter(model: nn.Module) -> str | None:
    """The name of the parameter of `model.forward` that takes a `DynamicCache`, if there is one."""
    required_types = _get_cache_annotations(getattr(model, "base_model", model)).values()
    if not all(issubclass(DynamicCache, required) for required in required_types):
        return None  # The trunk has its own cache class, as MiniMax's does.
    for name in _get_cache_annotations(model):
        return name
    parameters = inspect.signature(model.forward).parameters
    return "past_key_values" if "past_key_values" in parameters else None  # Custom model code


def _get_cache_annotations(model: nn.Module) -> dict[str, type]:
    """The `Cache` class that each parameter of `model.forward` is annotated with, if any."""
    return {
        name: annotation
        for name, parameter in inspect.signature(model.forward).parameters.items()
        for annotation in get_args(parameter.annotation)
        if isinstance(annotation, type) and issubclass(annotation, Cache)
    }


def is_recurrent(cache: Cache) -> bool:
    """Whether it has only recurrent layers, which keep no keys and need no attention mask."""
    return bool(cache.layers) and not any(isinstance(x, CacheLayerMixin) for x in cache.layers)


def count_cached_tokens(arguments: Mapping[str, Any]) -> int | None:
    """The number of tokens in a call's cache, or None if its state does not record that."""
    if (cache := find_cache(arguments)) is None:
        return None if find_custom_state(arguments) else 0
    if is_recurrent(cache):
        return None if cache.has_previous_state() else 0
    if token_count := int(cache.get_seq_length()):
        return token_count
    # That is the first layer's length, and MiniMax's linear attention layers leave theirs at 0.
    layers = (x for x in cache.layers if isinstance(x, CacheLayerMixin))
    return max((int(layer.get_seq_length()) for layer in layers), default=0)


def get_cache_metadata(cache: Cache) -> dict[Any, Any]:
    """A dict that is stored on the cache, so it is copied and freed with it."""
    return vars(cache).setdefault("geomhooks_metadata", {})


def write_row_data(cache: Cache, tensors: Sequence[Tensor]) -> None:
    """Stores `[row, position]` tensors that follow the cache when it is reordered or cropped.

    They are kept on the cache's last layer, and that one object's methods are wrapped. So they are
    freed, copied and saved with the cache, and depend on no model, hook or thread.
    """
    if not cache.layers:
        return
    layer = cache.layers[-1]
    if not hasattr(layer, _ROW_DATA_ATTRIBUTE):
        for name in (*_ROW_OPERATIONS, "reset"):
            if hasattr(layer, name):
                setattr(layer, name, _TrackedMethod(layer, name))
    # An offloaded layer's values may still be in transit to the CPU.
    sample = None if cache.offloading else _sample_layer(layer)
    setattr(layer, _ROW_DATA_ATTRIBUTE, _RowData(tuple(tensors), sample))


def read_row_data(cache: Cache | None) -> tuple[Tensor, ...] | None:
    """What `write_row_data` stored, or None if the cache has had an untracked change since."""
    data = _get_row_data(cache.layers[-1]) if cache is not None and cache.layers else None
    return None if data is None else data.tensors


class _RowData(NamedTuple):
    tensors: tuple[Tensor, ...]
    sample: str | None  # A few of the layer's values, which reveal an untracked change.


class _TrackedMethod:
    """Wraps one method of a cache layer, and applies the same operation to its row data."""

    def __init__(self, layer: Any, name: str) -> None:
        # A strong reference would form a cycle, which keeps a finished cache in memory.
        self._layer, self._name = weakref.ref(layer), name

    def __reduce__(self) -> tuple:
        return _TrackedMethod, (self._layer(), self._name)  # A copy binds to the copied layer.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self._layer()
        data = _get_row_data(layer)
        setattr(layer, _ROW_DATA_ATTRIBUTE, None)
        result = getattr(type(layer), self._name)(layer, *args, **kwargs)
        if data is not None and self._name != "reset":
            (argument,) = (*args, *kwargs.values())
            tensors = tuple(_ROW_OPERATIONS[self._name](t, argument) for t in data.tensors)
            sample = None if data.sample is None else _sample_layer(layer)
            setattr(layer, _ROW_DATA_ATTRIBUTE, _RowData(tensors, sample))
        return result


def _get_row_data(layer: Any) -> _RowData | None:
    data = getattr(layer, _ROW_DATA_ATTRIBUTE, None)
    is_stale = data is not None and data.sample is not None and data.sample != _sample_layer(layer)
    return None if is_stale else data


def _sample_layer(layer: Any) -> str:
    """Part of each row's latest keys or recurrent state. As text, NaN equals itself."""
    keys = getattr(layer, "keys", None)
    if isinstance(keys, Tensor) and keys.ndim == 4:
        return repr(keys[:, 0, -1:, :4].tolist())
    states = getattr(layer, "conv_states", {}).values()
    return repr([state[:, 0].tolist() for state in states if state is not None])
