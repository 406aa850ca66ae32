"""A tiny real Bridge with planted concepts in a skewed basis, built with no download.

Each word has a stem and three independent binary features, and each feature has one latent axis.
The unembedding is a skewed image of that latent space. So the metric should move one feature and
no other, the raw direction should leak, and pairs of unrelated words should do nothing.
"""

import itertools
import random
from typing import Any, NamedTuple

import torch
from einops import pack, reduce, repeat
from tokenizers import Tokenizer, models, pre_tokenizers
from transformer_lens.model_bridge import TransformerBridge
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

NOTICE = (
    "This model is synthetic: its concepts were planted and its words are made up. "
    "The results are no evidence about pretrained models."
)
_FEATURES = ("gender", "plural", "capitalized")
_FORMS = list(itertools.product((0, 1), repeat=len(_FEATURES)))  # A value for each feature.
_STEMS = ["".join(letters) for letters in itertools.product("bdfgklmn", "aeiou", "prtvz")]
_HIDDEN_SIZE = 48
_PAIR_COUNT = 30
_CONTEXT_COUNT = 200


class Planted(NamedTuple):
    model: Any
    concepts: dict[str, list[tuple[str, str]]]
    contexts: list[str]


def planted(seed: int = 0) -> Planted:
    """Builds the synthetic model.

    Args:
        seed: Seeds the weights, the pairs and the contexts.

    Returns:
        The Bridge, each concept's pairs, and 200 contexts.

    Example:
        >>> list(planted().concepts)
        ['gender', 'plural', 'capitalized', 'unrelated']
    """
    rng = random.Random(seed)
    words = [_inflect_stem(stem, form) for stem in _STEMS for form in _FORMS]
    concepts = _sample_pairs(rng)
    contexts = [" ".join(rng.choices(words, k=rng.randint(3, 9))) for _ in range(_CONTEXT_COUNT)]
    return Planted(_build_bridge(words, seed), concepts, contexts)


def _inflect_stem(stem: str, form: tuple[int, ...]) -> str:
    feminine, plural, capitalized = form
    word = stem + ("a" if feminine else "o") + ("s" if plural else "")
    return word.capitalize() if capitalized else word


def _sample_pairs(rng: random.Random) -> dict[str, list[tuple[str, str]]]:
    """Samples pairs that differ in one feature, and unrelated pairs. No stem is reused."""
    stems = list(_STEMS)
    rng.shuffle(stems)
    concepts: dict[str, list[tuple[str, str]]] = {name: [] for name in (*_FEATURES, "unrelated")}
    for _ in range(_PAIR_COUNT):
        for axis, name in enumerate(_FEATURES):
            stem, form = stems.pop(), rng.choice(_FORMS)
            lo, hi = (_inflect_stem(stem, (*form[:axis], v, *form[axis + 1 :])) for v in (0, 1))
            concepts[name].append((f" {lo}", f" {hi}"))
        lo, hi = (_inflect_stem(stems.pop(), rng.choice(_FORMS)) for _ in range(2))
        concepts["unrelated"].append((f" {lo}", f" {hi}"))
    return concepts


def _sample_unembedding() -> torch.Tensor:
    signs = torch.tensor(_FORMS) * 2.0 - 1
    features = repeat(signs, "form feature -> (stem form) feature", stem=len(_STEMS))
    meanings = torch.randn(len(_STEMS), _HIDDEN_SIZE - len(_FEATURES))
    meanings = repeat(meanings, "stem meaning -> (stem form) meaning", form=len(_FORMS))
    latent, _ = pack([features, meanings], "word *")
    left, right = torch.linalg.qr(torch.randn(2, _HIDDEN_SIZE, _HIDDEN_SIZE)).Q
    noisy = latent + 0.1 * torch.randn_like(latent)
    skewed = noisy @ (left * torch.logspace(-2, 0, _HIDDEN_SIZE)) @ right
    return skewed + torch.randn(_HIDDEN_SIZE)


def _build_bridge(words: list[str], seed: int) -> Any:
    vocabulary = {token: index for index, token in enumerate([*words, "<s>", "<unk>"])}
    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=_HIDDEN_SIZE,
        intermediate_size=_HIDDEN_SIZE,
        num_hidden_layers=1,
        num_attention_heads=4,
        architectures=["LlamaForCausalLM"],
    )
    with torch.random.fork_rng([]):
        torch.random.default_generator.manual_seed(seed)
        model = LlamaForCausalLM(config).eval()
        word_rows = _sample_unembedding()
    special_rows = repeat(reduce(word_rows, "word d -> d", "mean"), "d -> token d", token=2)
    model.lm_head.weight.data.copy_(torch.cat([word_rows, special_rows]))
    model.config.name_or_path = "synthetic"

    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>")
    return TransformerBridge.boot_transformers(
        "synthetic", hf_model=model, tokenizer=tokenizer, device="cpu"
    )
