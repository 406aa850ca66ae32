"""Loads a model and its tokenizer by name, and tracks the Hub commit that it came from."""

__lazy_modules__ = ["transformers.utils"]

import warnings
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers.utils import logging

from geomhooks.core.errors import GeometryError, summarize_error
from geomhooks.core.processes import get_world_size
from geomhooks.models.checkpoint import (
    Checkpoint,
    get_language_model_class,
    raise_missing_library,
    read_config,
    reject_classifier,
)
from geomhooks.models.repository import ADAPTER_CONFIG_FILE, CONFIG_FILE, Adapter, Repository
from geomhooks.models.reward_heads import ARMORM_HEAD, find_standard_heads

_CLASSIFIER_BY_PEFT_TASK = {
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
}
# The commits of the models from `load_model`. Configurations are unhashable, so the key is `id`.
_COMMIT_BY_CONFIG_ID: dict[int, str] = {}


def load_model(
    name: str,
    revision: str | None,
    device: str,
    dtype: str,
    *,
    device_map: str | None = None,
    classifier: bool = False,
) -> tuple[Any, Any]:
    """Loads a causal model or a classifier, and its tokenizer, with no pickle or remote code."""
    options = {"dtype": dtype, "device_map": _resolve_device_map(device, device_map, dtype)}
    repository = Repository(name, revision)
    try:
        if repository.has_file(ADAPTER_CONFIG_FILE):
            model, tokenizer = _load_adapted_model(repository, classifier, options)
        else:
            model = _load_base_model(repository, None, classifier, options)
            tokenizer = repository.load_tokenizer()
    except GeometryError:
        raise
    except Exception as error:  # The Hub client and each file format have their own types.
        may_be_network_error = repository.commit is not None and isinstance(error, OSError)
        advice = " Check your access and the network." if may_be_network_error else ""
        raise GeometryError(
            f"Can't load model {name!r}: {summarize_error(error)}{advice}"
        ) from error
    if repository.commit is not None:
        _COMMIT_BY_CONFIG_ID[id(model.config)] = repository.commit
        weakref.finalize(model.config, _COMMIT_BY_CONFIG_ID.pop, id(model.config))
    return model, tokenizer


def get_revision(config: Any) -> str | None:
    """Returns the Hub commit of a loaded model, or None if it is unknown.

    transformers does not record it. For a model that `load_model` did not load, it is therefore
    known only if the cache has exactly one commit of the repository.
    """
    if id(config) in _COMMIT_BY_CONFIG_ID:
        return _COMMIT_BY_CONFIG_ID[id(config)]
    name = getattr(config, "name_or_path", "")
    try:
        path = None if Path(name).is_dir() else try_to_load_from_cache(name, CONFIG_FILE)
    except ValueError:  # Not a valid repository name.
        return None
    snapshots = list(Path(path).parents[1].iterdir()) if isinstance(path, str) else []
    return snapshots[0].name if len(snapshots) == 1 else None


def silence_transformers(progress_bars: bool) -> None:
    logging.set_verbosity_error()
    if not progress_bars:
        logging.disable_progress_bar()


def _resolve_device_map(device: str, device_map: str | None, dtype: str) -> Any:
    """Returns a `device_map`, with which transformers loads each tensor directly to its device."""
    if device_map is None:
        resolved = _resolve_device(device)
        if (resolved.type, dtype) == ("cpu", "float16"):
            warnings.warn("float16 is slow on most CPUs. Use float32 or bfloat16.", stacklevel=3)
        return {"": resolved}
    if device != "auto":
        raise GeometryError("Give --device or --device-map, not both.")
    if get_world_size() > 1:
        raise GeometryError(
            "--device-map spreads one model over all the GPUs, so several processes would each "
            "fill them. Run without accelerate launch, or leave out --device-map."
        )
    return device_map


def _resolve_device(name: str) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(default if name == "auto" else name)
        if device.type == "meta":
            raise ValueError("it holds no values")
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, ValueError) as error:
        raise GeometryError(f"Can't use device {name!r}: {summarize_error(error)}") from error


def _load_adapted_model(
    repository: Repository, classifier: bool, options: dict[str, Any]
) -> tuple[Any, Any]:
    source = repository.source
    if find_spec("peft") is None:
        raise GeometryError(f"{source} is a PEFT adapter. To load it, pip install peft.")
    from peft import PeftModel

    adapter = Adapter(repository)
    if adapter.base is repository:
        raise GeometryError(
            f"{source} contains both a model and a PEFT adapter. Move the adapter's files to a "
            "separate directory, and pass that directory."
        )
    has_tokenizer = repository.has_file("tokenizer_config.json")
    tokenizer = (repository if has_tokenizer else adapter.base).load_tokenizer()
    model = _load_base_model(adapter.base, adapter, classifier, options)
    model.config.name_or_path = source
    _resize_embeddings(model, adapter)
    return PeftModel.from_pretrained(
        model, str(repository.directory), torch_device="cpu"
    ), tokenizer


def _resize_embeddings(model: Any, adapter: Adapter) -> None:
    """Resizes the vocabulary to that of the adapter's copy of the input embedding, if it has one.

    `AutoPeftModel` uses the tokenizer's size instead, which can differ from both.
    """
    embedding = model.get_input_embeddings()
    prefix = next(name for name, module in model.named_modules() if module is embedding)
    for name in (f"{prefix}.weight", f"{prefix}.base_layer.weight"):
        if name in adapter.tensors and len(adapter.tensors[name]) != embedding.num_embeddings:
            model.resize_token_embeddings(len(adapter.tensors[name]), mean_resizing=False)
            return


def _load_base_model(
    repository: Repository, adapter: Adapter | None, classifier: bool, options: dict[str, Any]
) -> Any:
    source, config = repository.source, read_config(repository)
    if classifier:
        model_class, class_options = _get_classifier_class(repository, adapter, config)
    else:
        model_class, class_options = get_language_model_class(config, source), {}
    # Fetched here because `from_pretrained` reports a failed request for it as an absent file.
    repository.fetch_file(getattr(config, "transformers_weights", "") or repository.find_weights())
    try:
        model, loading_info = model_class.from_pretrained(
            source,
            # For "main", transformers would take missing safetensors from a conversion branch.
            revision=repository.commit,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
            **class_options | options,
        )
    except ImportError as error:
        raise_missing_library(config, source, error)
    adapter_names = list(adapter.tensors) if adapter else []
    if not classifier:
        # A classifier with tied embeddings has every weight that a language model needs.
        reject_classifier(model, [*loading_info["unexpected_keys"], *adapter_names])
    if missing := sorted(set(loading_info["missing_keys"]).difference(adapter_names)):
        raise GeometryError(
            f"Can't load {source!r} as {type(model).__name__}: it has no weights for "
            f"{missing[0]} ({len(missing)} in all). Pass a complete checkpoint of that class."
        )
    if getattr(config, "quantization_config", None) and not getattr(model, "is_quantized", False):
        _cast_unquantized_parameters(model, getattr(torch, options["dtype"]))
    return model


def _get_classifier_class(
    repository: Repository, adapter: Adapter | None, config: Any
) -> tuple[Any, dict[str, Any]]:
    """Returns the class that computes a classifier's scores, and its `from_pretrained` options."""
    if (
        adapter is not None
        and adapter.task_type in _CLASSIFIER_BY_PEFT_TASK
        and (heads := find_standard_heads(adapter.tensors))
    ):
        # The adapter's head replaces any head of the base model.
        return _CLASSIFIER_BY_PEFT_TASK[adapter.task_type], {
            "num_labels": len(adapter.tensors[f"{heads[0]}.weight"]),
            "ignore_mismatched_sizes": True,
        }
    class_name = (config.architectures or ["AutoModel"])[0]
    if hasattr(transformers, class_name):
        return getattr(transformers, class_name), {}
    checkpoint = Checkpoint(repository.source, repository.commit)
    if f"{ARMORM_HEAD}.weight" not in checkpoint or f"{ARMORM_HEAD}.bias" in checkpoint:
        raise GeometryError(
            f"Can't load model {repository.source!r}: its class, {class_name}, is not in "
            "transformers. Load it in Python, and call score_correlation."
        )
    # Without its gate, ArmoRM is a standard classifier whose head has a different name.
    return transformers.AutoModelForSequenceClassification, {
        "num_labels": len(checkpoint[f"{ARMORM_HEAD}.weight"]),
        "problem_type": "regression",
        "key_mapping": {f"^{ARMORM_HEAD}": "score"},
    }


def _cast_unquantized_parameters(model: Any, dtype: torch.dtype) -> None:
    """transformers dequantizes weights to `dtype`, but leaves the others in their stored dtype.

    `model.to(dtype)` would also round buffers, such as the rotary frequencies.
    """
    stored_dtype = model.get_input_embeddings().weight.dtype
    for parameter in model.parameters():
        if parameter.dtype == stored_dtype:
            parameter.data = parameter.data.to(dtype)
