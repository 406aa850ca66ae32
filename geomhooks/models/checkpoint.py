"""Reads the head that `from_pretrained` would load, without loading or downloading the rest.

The architecture is verified on a skeleton: a copy of the model with no weights and no layers.
"""

from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers.configuration_utils import get_configuration_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from geomhooks.core.errors import GeometryError, UnsupportedModelError, summarize_error
from geomhooks.core.files import PathLike
from geomhooks.core.tensors import FLOAT_DTYPES
from geomhooks.models.repository import ADAPTER_CONFIG_FILE, CONFIG_FILE, Adapter, Repository
from geomhooks.models.reward_heads import find_standard_heads
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import load_tekken
from geomhooks.models.validation import raise_unsupported

_TOKENIZER_PARSERS = {"tokenizer.json": Tokenizer.from_file, "tekken.json": load_tekken}
_HEADER_FETCH_THREADS = 8
_FROM_HF_ADVICE = "Load the model in Python, and call from_hf."


class Checkpoint(Mapping[str, Tensor]):
    """Memory-mapped tensors by name. A shard is downloaded when one of its tensors is read.

    For a PEFT adapter these are the base model's tensors, overridden by the adapter's.

    Attributes:
        repository: The repository that has the model's configuration and weights.
        repositories: The named repository, followed by its base model's if it is an adapter.
        adapter_tensors: The adapter's tensors, if there is an adapter.
        config: The fields of the model's configuration.
    """

    def __init__(self, source: PathLike, revision: str | None = None) -> None:
        self.source = str(source)
        self.repository = Repository(self.source, revision)
        self.repositories = [self.repository]
        self.adapter_tensors: dict[str, Tensor] = {}
        if self.repository.has_file(ADAPTER_CONFIG_FILE):
            adapter = Adapter(self.repository)
            self.repository, self.adapter_tensors = adapter.base, adapter.tensors
            self.repositories.append(adapter.base)
        self.config = self.repository.read_json(CONFIG_FILE)
        if versions := self.config.get("configuration_files"):
            self.config = self.repository.read_json(get_configuration_file(versions))
        self._shard_by_tensor = self._locate_tensors()
        self._names = dict.fromkeys([*self._shard_by_tensor, *self.adapter_tensors])

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.adapter_tensors.get(name)
        if tensor is None:
            tensor = self.repository.open_safetensors(self._shard_by_tensor[name]).get_tensor(name)
        if tensor.dtype not in FLOAT_DTYPES:
            raise UnsupportedModelError(
                f"{name} of {self.source} is quantized ({tensor.dtype}). Use the original weights."
            )
        # from_pretrained casts to the configuration's dtype, regardless of the stored one.
        dtype = getattr(
            torch, str(self.config.get("dtype") or self.config.get("torch_dtype")), None
        )
        return tensor.to(dtype) if dtype in FLOAT_DTYPES else tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names  # The inherited method would download the tensor.

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def read_tokenizer(self) -> Tokenizer | None:
        """Reads the checkpoint's tokenizer, or its base model's. None if neither has one."""
        for repository in self.repositories:
            for name, parse in _TOKENIZER_PARSERS.items():
                if repository.has_file(name):
                    return repository.parse_file(name, parse)
        return None

    def _locate_tensors(self) -> dict[str, str]:
        weights_file = self.config.get("transformers_weights") or self.repository.find_weights()
        if weights_file.endswith(".safetensors"):
            names = self.repository.open_safetensors(weights_file).keys()
            return dict.fromkeys(names, weights_file)
        if not weights_file.endswith(".safetensors.index.json"):
            raise GeometryError(
                f"{self.source} has its weights in {weights_file!r} (transformers_weights), which "
                f"is not safetensors. {_FROM_HF_ADVICE}"
            )
        # transformers takes only the shard names from the index. It loads every tensor of each
        # shard in order, so the shards' headers decide, and the last copy of a tensor wins.
        index = self.repository.read_json(weights_file)["weight_map"]
        shards = sorted(set(index.values()))
        with ThreadPoolExecutor(_HEADER_FETCH_THREADS) as pool:
            headers = list(pool.map(self.repository.list_tensors, shards))
        return {
            name: shard
            for shard, header in zip(shards, headers, strict=True)
            for name in header or [name for name in index if index[name] == shard]
        }


def read_unembedding(checkpoint: Checkpoint) -> tuple[Tensor, Tensor | None]:
    """Verifies the architecture, and returns the vocabulary head's weight and bias."""
    model = _build_skeleton(read_config(checkpoint.repository), checkpoint.source)
    head = model.get_output_embeddings()
    # Names are collected first, because verification unties weights. A tied weight has two names,
    # and the head's own, which is registered last, takes precedence.
    parameters = list(model.named_parameters(remove_duplicate=False))
    weight_names = [name for name, parameter in reversed(parameters) if parameter is head.weight]
    bias_names = [name for name, parameter in parameters if parameter is head.bias]
    stored_names = _map_to_stored_names(model, checkpoint)
    _verify_skeleton(model)

    if weight_names[0] not in stored_names:
        reject_classifier(model, checkpoint)
    adapter_tensors = checkpoint.adapter_tensors
    reject_classifier(model, adapter_tensors)
    head_modules = tuple(name.rpartition(".")[0] + "." for name in weight_names)
    is_adapted = any(name.startswith(head_modules) for name in adapter_tensors)
    if is_adapted and weight_names[0] not in adapter_tensors:  # A full copy can be read directly.
        cause = "its PEFT adapter changes the head, or the embedding that is tied to it"
        raise_unsupported(model, cause, f"{_FROM_HF_ADVICE} A head's adapter must be merged first.")

    def read_first(names: list[str]) -> Tensor:
        for name in names:
            if name in stored_names:
                return checkpoint[stored_names[name]]
        raise GeometryError(f"{checkpoint.source} has no vocabulary head ({' or '.join(names)}).")

    return read_first(weight_names), read_first(bias_names) if bias_names else None


def read_config(repository: Repository) -> Any:
    directory = repository.fetch_file(CONFIG_FILE).parent
    try:
        return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except ValueError as error:
        model_type = repository.read_json(CONFIG_FILE).get("model_type")
        raise UnsupportedModelError(
            f"Can't use {repository.source}: transformers does not know {model_type!r} with these "
            f"settings, and geomhooks runs no remote code ({summarize_error(error)[:100]}). "
            f"{_FROM_HF_ADVICE}"
        ) from error


def get_language_model_class(config: Any, source: str) -> Any:
    """Returns the auto class for a causal model, or else for a multimodal text generator."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise UnsupportedModelError(
        f"Can't use {source}: transformers does not know {config.model_type!r} as a causal "
        "decoder. If it is one, load it in Python and call from_hf."
    )


def reject_classifier(model: Any, tensor_names: Collection[str]) -> None:
    if heads := find_standard_heads(tensor_names):
        cause = f"the checkpoint ends in {heads[0]}: it is a classifier, not a causal decoder"
        raise_unsupported(
            model, cause, "Use geomhooks objectives, or MultiObjectiveGeometry.from_checkpoint."
        )


def raise_missing_library(config: Any, source: str, error: ImportError) -> NoReturn:
    """Reports a missing library such as timm, unless the text model is unsupported anyway."""
    text_config = config.get_text_config()
    if text_config is not config and type(text_config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        _verify_skeleton(_build_skeleton(text_config, source))
    cause = " ".join(str(error).split())[:300]
    raise GeometryError(f"Can't use {source}: it needs another library. {cause}") from error


def _map_to_stored_names(model: Any, checkpoint: Checkpoint) -> dict[str, str]:
    """Maps the name under which transformers loads each tensor to its name in the checkpoint."""
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    prefix, state_dict = model.base_model_prefix, model.state_dict()
    return {rename_source_key(name, rules, [], prefix, state_dict)[0]: name for name in checkpoint}


def _build_skeleton(config: Any, source: str) -> Any:
    """Builds the architecture on the meta device, with a vocabulary of 16 tokens."""
    model_class = get_language_model_class(config, source)
    try:
        text_config = config.get_text_config()
        text_config.vocab_size, text_config.pad_token_id, text_config.use_cache = 16, 0, False
        with torch.device("meta"):
            model = model_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except ImportError as error:
        raise_missing_library(config, source, error)
    except Exception as error:  # Each architecture validates its configuration differently.
        raise UnsupportedModelError(
            f"Can't use {source}: transformers can't build it ({summarize_error(error)}). "
            f"{_FROM_HF_ADVICE}"
        ) from error
    causal_flags = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    if config.is_encoder_decoder or (causal_flags and not any(causal_flags)):
        raise_unsupported(model, "the checkpoint is not a causal decoder", "Use one.")
    return model


def _verify_skeleton(model: Any) -> None:
    """Deletes the layers, fills the other tensors, and probes the path from norm to logits."""
    for module in list(model.modules()):
        # A list of leaf modules is not a layer stack, and the model may index into it.
        if isinstance(module, nn.ModuleList) and any(list(child.children()) for child in module):
            del module[:]
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = _create_placeholder(parameter, generator)
            setattr(module, name, nn.Parameter(values, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, _create_placeholder(buffer, generator))
    try:
        HeadAdapter(model).verify()
    except GeometryError:
        raise
    except Exception as error:  # This runs the architecture's own code.
        cause = f"its head can't be checked without its layers ({summarize_error(error)})"
        raise_unsupported(model, cause, _FROM_HF_ADVICE)


def _create_placeholder(like: Tensor, generator: torch.Generator) -> Tensor:
    """Broadcasts one random row to the shape of `like`, which may be a table of gigabytes."""
    row = torch.zeros(like.shape[-1:], dtype=like.dtype, device="cpu")
    if like.is_floating_point():
        row.uniform_(generator=generator)
    return row.expand(like.shape)
