"""Every use of another library's private names, and all reading of stack frames.

Nothing here has a public route, or one that is fast enough for every forward pass. Each function
has a canary in tests/models/test_private_api.py, which fails when a new release of PyTorch,
transformers, TransformerLens or accelerate changes what it relies on.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

# PyTorch


def get_child(module: nn.Module, name: str) -> Any:
    """A submodule, or None. `getattr` takes ten times as long, as it first fails elsewhere."""
    return module._modules.get(name)


def get_parameter(module: nn.Module, name: str) -> Any:
    """As `getattr(module, name, None)`, but as fast as `child` for a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name, None)


def is_replica(module: nn.Module) -> bool:
    """Whether it is one of the copies that `DataParallel` makes for a forward pass."""
    return vars(module).get("_is_replica", False)


def unwrap_compiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` was given, or `model` itself."""
    original = get_child(model, "_orig_mod")
    return model if original is None else original


def invalidate_compiled_guards(module: nn.Module) -> None:
    """On torch 2.11, compiled code skips its checks of a model until a dict like this changes."""
    module._parameters["geomhooks"] = None
    del module._parameters["geomhooks"]


def get_version(tensor: Tensor) -> int | None:
    """How often a tensor was changed in place. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def move_pre_hook_to_end(module: nn.Module, handle: RemovableHandle) -> None:
    """Moves a forward pre-hook behind the module's others, unless it has been removed."""
    hooks: Any = module._forward_pre_hooks
    if handle.id in hooks:
        hooks.move_to_end(handle.id)


def move_output_capture_to_end(module: nn.Module) -> None:
    """Makes `output_hidden_states` see the edits of the module's other forward hooks.

    transformers collects them with hooks that it adds on first use, and never removes.
    """
    hooks: Any = module._forward_hooks
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", None) == "output_capturing_hook":
            hooks.move_to_end(key)


def _skip_in_thread(thread: int, hook: Callable, *args: Any) -> Any:
    return None if threading.get_ident() == thread else hook(*args)


_BYPASS_LOCK = threading.RLock()  # Overlapping blocks would restore each other's wrappers.


@contextmanager
def bypass_hooks(model: nn.Module) -> Iterator[None]:
    """This thread's passes skip the forward hooks that the model has now. Other threads' don't.

    Each hook is wrapped in place, so its order and its handle stay valid throughout.
    """
    with _BYPASS_LOCK:
        entries = [
            (hooks, key, hook)
            for module in model.modules()
            for hooks in (module._forward_hooks, module._forward_pre_hooks)
            for key, hook in list(hooks.items())
        ]
        try:
            for hooks, key, hook in entries:
                wrapped = partial(_skip_in_thread, threading.get_ident(), hook)
                if key in hooks:  # Another thread may have removed it.
                    hooks[key] = wrapped
            yield
        finally:
            for hooks, key, hook in entries:
                if key in hooks:
                    hooks[key] = hook


# accelerate, PEFT and TransformerLens


def get_active_module(module: Any) -> Any:
    """The module that runs for this one: PEFT keeps a trained copy for each adapter."""
    copies = get_child(module, "modules_to_save")
    if copies is None:
        return module
    active = module.active_adapters
    if module.disable_adapters or not active or not all(name in copies for name in active):
        return module.original_module
    return copies[active[0]]


def get_instance_forward(module: nn.Module) -> Callable | None:
    """A `forward` set on this instance, looking through accelerate's wrapper that moves tensors."""
    return vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")


def is_processed(bridge: Any) -> bool:
    """Whether its basis has changed. `process_weights()` leaves `compatibility_mode` False."""
    return bridge._weights_processed or bridge.compatibility_mode


# The stack. TransformerLens gives a hook function an activation and a HookPoint, which does not
# know its model, and a Bridge pads strings without giving the model a mask. Both facts are in the
# arguments of the calls that are in progress.


def _iter_method_frames() -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """The name, object and variables of each method that this thread is in, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            variables = frame.f_locals
            yield frame.f_code.co_name, variables.get("self"), variables
        frame = frame.f_back


def find_caller(matches: Callable[[object], bool]) -> Any:
    """The nearest object that `matches` and has a method in progress, or None."""
    return next((caller for _, caller, _ in _iter_method_frames() if matches(caller)), None)


def get_call_arguments(module: nn.Module) -> tuple[tuple, dict[str, Any]] | None:
    """The arguments of the call of `module` that this thread is in, or None."""
    for name, caller, variables in _iter_method_frames():
        if caller is module and name == "_call_impl":
            return variables["args"], variables["kwargs"]
    return None


def get_forward_variables(model: nn.Module) -> list[Any]:
    """The local values of each `forward` in progress inside this thread's call of `model`."""
    values: list[Any] = []
    for name, caller, variables in _iter_method_frames():
        if caller is model and name == "_call_impl":
            break
        if name == "forward":
            values += variables.values()
    return values


def find_chunked_prompt(model: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The whole prompt and its mask, if `model.generate` is now prefilling it in chunks.

    A pass's own arguments do not tell a chunk from a step of decoding.
    """
    for name, caller, variables in _iter_method_frames():
        if caller is model and name == "_prefill" and "input_chunks" in variables:
            return variables["input_ids"], variables["attention_mask"]
    return None


def find_generation_prompt(model: nn.Module) -> tuple[int, Tensor | None] | None:
    """The padded length and the mask of the prompts, if this thread is generating with `model`.

    A pass's own arguments do not give them without a cache, or when it checks candidate tokens.
    """
    prompt = None
    for name, caller, variables in _iter_method_frames():
        if name == "get_unconditional_logits":  # Classifier-free guidance has its own prompt.
            break
        if caller is model and name == "generate" and "input_ids_length" in variables:
            mask = variables["model_kwargs"].get("attention_mask")
            # transformers drops a mask of ones, which may also cover a cache that it was given.
            dropped_length = getattr(variables["generation_config"], "_mask_length", None)
            length = dropped_length or variables["inputs_tensor"].shape[1]
            prompt = (length, None) if mask is None else (mask.shape[1], mask)
        elif name == "_generate_tokens" and getattr(caller, "original_model", None) is model:
            prompt = variables["input_tokens"].shape[1], None
    return prompt  # The outermost call's, since a model can be its own assistant.


def get_text_lengths(bridge: Any) -> list[int] | None:
    """The number of tokens in each string, if the Bridge's call in progress was given strings."""
    for _, caller, variables in _iter_method_frames():
        given = variables.get("input") if caller is bridge else None
        if isinstance(given, str | list):
            bos = variables.get("prepend_bos", variables.get("kwargs", {}).get("prepend_bos"))
            texts = [given] if isinstance(given, str) else given
            return [bridge.to_tokens(text, prepend_bos=bos).shape[1] for text in texts]
    return None
