"""The sites at the outputs of a model's blocks, which are found by behaviour."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from geomhooks.core.errors import GeometryError, require_integer
from geomhooks.models import private_api
from geomhooks.models.sites import HeadAdapter, TensorFunction
from geomhooks.models.threads import (
    THREAD_STATE,
    UncopyableHook,
    restrict_to_thread,
    use_eval_mode,
)
from geomhooks.models.validation import get_input_device, raise_unsupported

_PROBE_IDS = [[3, 4, 5, 8]]
_SKIP_LOCK = threading.RLock()  # Overlapping skips would restore each other's `forward`.

type Layers = int | Iterable[int] | str | None


class BlockSite:
    """The output of one block: the residual stream after it."""

    def __init__(self, adapter: HeadAdapter, block: nn.Module, layer: int, template: Any) -> None:
        self.block, self.layer, self.output_template = block, layer, template
        self.hooked_module = block if adapter.bridge is None else getattr(block, "hook_out", block)

    def register(self, function: TensorFunction, thread_local: bool = False) -> RemovableHandle:
        def hook(_module: nn.Module, _args: tuple, output: Any) -> Any:
            return replace_hidden_state(output, function(get_hidden_state(output)))

        wrap = restrict_to_thread if thread_local else UncopyableHook
        handle = self.hooked_module.register_forward_hook(wrap(hook))
        private_api.move_output_capture_to_end(self.hooked_module)
        return handle


class BlockTrace(NamedTuple):
    """What a probe of the blocks found.

    Attributes:
        path: The name of their list in the decoder.
        outputs: Each block's output on the probe's last token. It identifies the trunk's weights.
        templates: An empty value of the type and length that each block returns.
        weights_key: Changes when any weight is replaced or updated, or an adapter is switched.
    """

    path: str
    outputs: Float[Tensor, "layer d"]
    templates: list[Any]
    weights_key: int


class _Call(NamedTuple):
    layer: int
    h_in: Any
    h_out: Any
    template: Any


_TRACES: weakref.WeakKeyDictionary[nn.Module, BlockTrace] = weakref.WeakKeyDictionary()


def get_hidden_state(output: Any) -> Any:
    """A block returns the residual stream, or a tuple that starts with it."""
    return output[0] if isinstance(output, tuple | list) and output else output


def replace_hidden_state(output: Any, h: Tensor) -> Any:
    return h if isinstance(output, Tensor) else type(output)((h, *output[1:]))


def find_block_sites(adapter: HeadAdapter, layers: Layers = "all") -> list[BlockSite]:
    trace = trace_blocks(adapter)
    blocks = list(adapter.decoder.get_submodule(trace.path).children())
    indices = resolve_layers(layers, len(blocks))
    return [BlockSite(adapter, blocks[i], i, trace.templates[i]) for i in indices]


@contextmanager
def skip_blocks(sites: Sequence[BlockSite], h: Tensor) -> Iterator[None]:
    """In this thread, the blocks of `sites` compute nothing and output `h`. Hooks still run."""
    thread_id = threading.get_ident()

    def forward(site: BlockSite, original: Callable, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread_id:
            return original(*args, **kwargs)
        hooked = h if site.hooked_module is site.block else site.hooked_module(h)
        return replace_hidden_state(site.output_template, hooked)

    with _SKIP_LOCK, ExitStack() as stack:
        for site in sites:
            replacement = partial(forward, site, site.block.forward)
            attributes = vars(site.block)
            if "forward" in attributes:
                stack.callback(attributes.__setitem__, "forward", attributes["forward"])
            else:
                stack.callback(attributes.pop, "forward", None)
            attributes["forward"] = replacement
        yield


def trace_blocks(adapter: HeadAdapter) -> BlockTrace:
    """Finds the longest list of modules that each run once, on the output of the one before."""
    decoder = adapter.decoder
    key = _compute_weights_key(decoder)
    if (trace := _TRACES.get(decoder)) is not None and trace.weights_key == key:
        return trace

    lists = {name: m for name, m in decoder.named_modules() if isinstance(m, nn.ModuleList)}
    calls: dict[str, list[_Call]] = {name: [] for name in lists}

    def record_call(
        name: str, index: int, _: nn.Module, args: tuple, kwargs: dict, out: Any
    ) -> None:
        tensors = args[0] if args else kwargs.get("hidden_states"), get_hidden_state(out)
        # The model may modify them in place afterwards.
        h_in, h_out = (t.to("cpu", copy=True) if isinstance(t, Tensor) else None for t in tensors)
        template = type(out)([None] * len(out)) if type(out) in (tuple, list) else torch.empty(0)
        calls[name].append(_Call(index, h_in, h_out, template))

    ids = torch.tensor(_PROBE_IDS, device=get_input_device(decoder)) % adapter.head.out_features
    with (
        private_api.bypass_hooks(decoder),
        THREAD_STATE.override("is_probing", True),
        use_eval_mode(decoder),
        torch.autocast(ids.device.type, enabled=False),
        ExitStack() as handles,
    ):
        for name, modules in lists.items():
            for index, module in enumerate(modules):
                hook = restrict_to_thread(record_call, name, index)
                handles.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        decoder(ids)

    shape = (*ids.shape, adapter.head.in_features)
    chains = [name for name in lists if _is_chain(calls[name], len(lists[name]), shape)]
    if not chains:
        cause = f"it has no list of blocks that pass a {list(shape)} residual stream to each other"
        raise_unsupported(adapter.model, cause, "Steer it at the head, with an Intervention.")
    path = max(chains, key=lambda name: len(lists[name]))
    outputs = torch.stack([call.h_out[0, -1].float() for call in calls[path]])
    templates = [call.template for call in calls[path]]
    trace = _TRACES[decoder] = BlockTrace(path, outputs, templates, key)
    return trace


def _compute_weights_key(decoder: nn.Module) -> int:
    state: list[object] = [
        (id(weight), weight.dtype, private_api.get_version(weight))
        for weight in decoder.parameters()
    ]
    if hasattr(decoder, "peft_config"):
        state += [
            repr((module.disable_adapters, module.active_adapters, vars(module).get("scaling")))
            for module in decoder.modules()
            if isinstance(getattr(type(module), "disable_adapters", None), property)
        ]
    return hash(tuple(state))


def _is_chain(calls: list[_Call], length: int, shape: tuple[int, ...]) -> bool:
    if not calls or [call.layer for call in calls] != list(range(length)):
        return False
    if any(h is None or h.shape != shape for call in calls for h in (call.h_in, call.h_out)):
        return False
    return all(torch.equal(a.h_out.to(b.h_in), b.h_in) for a, b in pairwise(calls))


def resolve_layers(layers: Layers, block_count: int) -> tuple[int, ...]:
    """Sorted zero-based indices. None is the blocks from 45% to 85% of the depth."""
    if layers is None:
        start = min(round(0.45 * block_count), block_count - 1)
        return tuple(range(start, max(round(0.85 * block_count), start + 1)))
    if isinstance(layers, str) and layers == "all":
        return tuple(range(block_count))
    values: list[Any] = [layers]
    is_scalar = isinstance(layers, str) or getattr(layers, "ndim", None) == 0
    if isinstance(layers, Iterable) and not is_scalar:
        values = list(layers)
    if not values:
        raise GeometryError("layers is empty. Give block indices, or 'all'.")
    name = f"A layer of this model with {block_count} blocks"
    values = [value.item() if isinstance(value, Tensor) else value for value in values]
    indices = (require_integer(value, name, -block_count, block_count - 1) for value in values)
    return tuple(sorted({index % block_count for index in indices}))
