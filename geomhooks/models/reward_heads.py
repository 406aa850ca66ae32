"""Finds and reads the reward head of a model or checkpoint, including PEFT's trained copies."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from geomhooks.core.errors import GeometryError, UnsupportedModelError, format_list
from geomhooks.models import private_api

ARMORM_HEAD = "regression_layer"
_ARMORM_TRANSFORM = "reward_transform_matrix"
_ARMORM_OBJECTIVES_BY_DATASET = {
    "helpsteer": "helpfulness correctness coherence complexity verbosity",
    "ultrafeedback": "overall_score instruction_following truthfulness honesty helpfulness",
    "beavertails": "is_safe",
    "prometheus": "score",
    "argilla": "overall_quality judge_lm",
    "code": "complexity style explanation instruction-following readability",
}
_ARMORM_OBJECTIVES = [
    f"{dataset}-{name}"
    for dataset, names in _ARMORM_OBJECTIVES_BY_DATASET.items()
    for name in names.split()
]
_STANDARD_HEADS = (
    ARMORM_HEAD,
    "score",
    "classifier",
    "classifier.out_proj",
    "classification_head.out_proj",
)


def find_standard_heads(tensor_names: Collection[str]) -> list[str]:
    """Returns the modules that have a weight and a standard name for a classifier's head."""
    return sorted(name for name in _STANDARD_HEADS if f"{name}.weight" in tensor_names)


def find_reward_head(model: Any, shape: tuple[int, int]) -> str:
    """Returns the name of the Linear of `shape` outside the base model. Standard names win."""
    base_model = getattr(model, "base_model", None)
    names = [
        name
        for prefix, child in model.named_children()
        if child is not base_model
        for name, module in _iter_active_modules(child, prefix)
        if isinstance(module, nn.Linear) and module.weight.shape == shape
    ]
    names = [name for name in names if name in _STANDARD_HEADS] or names
    if len(names) != 1:
        raise GeometryError(
            f"{type(model).__name__} must have one reward head of shape {list(shape)} for these "
            f"objectives, and has {format_list(names) or 'none'}. Use the model they came from."
        )
    return names[0]


def read_reward_head(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], tensor: str | None, effective: bool
) -> dict[str, Any]:
    """Returns the `weight`, `names`, `bias` and `transform` for `MultiObjectiveGeometry`."""
    head = _select_head(tensors, tensor)
    weight = tensors[f"{head}.weight"]
    if weight.is_meta:
        raise UnsupportedModelError(f"{head} is on the meta device. Use from_checkpoint.")
    labels = config.get("id2label") or {}
    names = [str(labels[key]) for key in sorted(labels, key=int)]
    transform = None
    if head == ARMORM_HEAD:
        transform = tensors.get(_ARMORM_TRANSFORM)
        count = config.get("num_objectives", len(weight if transform is None else transform))
        if count != len(weight):
            raise GeometryError(
                f"{head} has {len(weight)} rows for {count} objectives, as a quantile head (QRM) "
                "does. Reduce it to one row each, and call MultiObjectiveGeometry(weight, names)."
            )
        if transform is not None and count == len(_ARMORM_OBJECTIVES):
            names = _ARMORM_OBJECTIVES
    if effective and transform is None:
        raise GeometryError(f"effective=True needs {_ARMORM_TRANSFORM}, which this head lacks.")
    return {
        "weight": weight,
        "names": names if len(set(names)) == len(weight) else None,
        "bias": tensors.get(f"{head}.bias"),
        "transform": transform if effective else None,
    }


def _select_head(tensor_names: Collection[str], tensor: str | None) -> str:
    """Returns the module that `tensor` names, or else the only one with a standard name."""
    heads = _STANDARD_HEADS if tensor is None else [tensor.removesuffix(".weight")]
    for head in heads:
        if any(name.startswith((f"{head}.base_layer.", f"{head}.lora_")) for name in tensor_names):
            raise UnsupportedModelError(
                f"The reward head, {head}, has an adapter, so its weight alone does not give its "
                "output. Merge the adapter first, with model.merge_and_unload()."
            )
    matches = [head for head in heads if f"{head}.weight" in tensor_names]
    if len(matches) == 1:
        return matches[0]
    # Candidates are selected by name, because their shapes would require downloading every shard.
    modules = [name.removesuffix(".weight") for name in tensor_names if name.endswith(".weight")]
    others = [name for name in modules if not re.search(r"\.\d+\.|embed|norm", name, re.I)]
    candidates = dict.fromkeys(find_standard_heads(tensor_names) + others)
    listing = format_list(candidates, show="{}.weight".format) or "none"
    cause = f"There is no tensor {tensor!r}" if tensor else "The reward head is ambiguous or absent"
    raise GeometryError(f"{cause}. Name it with tensor=... (--tensor). Candidates: {listing}.")


def get_active_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers of the active modules, by their names without PEFT."""
    tensors: dict[str, Tensor] = {}
    for name, module in _iter_active_modules(model):
        tensors.update(module.named_parameters(name, recurse=False))
        tensors.update(module.named_buffers(name, recurse=False))
    return tensors


def _iter_active_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """As `named_modules`, with each of PEFT's wrappers replaced by its active copy."""
    module = private_api.get_active_module(module)
    yield name, module
    for child_name, child in module.named_children():
        yield from _iter_active_modules(child, f"{name}.{child_name}" if name else child_name)
