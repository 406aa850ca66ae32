"""`RepresentationGeometry`: a head's metric, with its construction, its tokenizer and concepts."""

__lazy_modules__ = ["geomhooks.models.checkpoint"]

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial
from types import EllipsisType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from geomhooks.core import covariance
from geomhooks.core.basis import GeometryBasis, create_basis
from geomhooks.core.concepts import ConceptDirection, Expansion, build_concept
from geomhooks.core.contrast import ContrastDirection, build_contrast
from geomhooks.core.directions import reject_objectives
from geomhooks.core.display import Describable, Table
from geomhooks.core.errors import GeometryError, require_integer, validate_ridge
from geomhooks.core.files import PathLike
from geomhooks.core.metric import Metric
from geomhooks.core.pair_search import NO_PAIRS_FOUND_ADVICE, find_pairs
from geomhooks.core.pairs import Pairs, Token, to_token_id
from geomhooks.core.screening import (
    RejectedPair,
    raise_for_rejected,
    resolve_token_ids,
    screen_pairs,
)
from geomhooks.core.serialization import Serializable, State, decode_fields, encode_fields
from geomhooks.core.vectors import Intervention, Measurement, require_intervention
from geomhooks.core.words import WordDirection, build_word_concept, tokenize_word, validate_words
from geomhooks.models.checkpoint import Checkpoint, read_unembedding
from geomhooks.models.sites import HeadAdapter
from geomhooks.models.tokenizer import decode_tokens, load_vocabulary, serialize_tokenizer

Population = Iterable[Token] | None


class TopToken(NamedTuple):
    """A row of `top_tokens`."""

    token: str
    id: int
    change: float


class RepresentationGeometry(Metric, Serializable, Describable):
    """The causal inner product of one model's head. Build it with `fit` or a `from_` method.

    It keeps its own copy of the head's weights and the tokenizer. All else is in float64. As part
    of another module it follows that module's device, but never its dtype.
    """

    def __init__(
        self,
        buffers: Mapping[str, Tensor],
        basis: GeometryBasis,
        ridge: float | None,
        tokenizer_json: str | None,
    ) -> None:
        super().__init__(buffers, basis, ridge)
        self.tokenizer_json = tokenizer_json
        self.register_load_state_dict_pre_hook(_unshare_buffers)

    @classmethod
    def fit(
        cls,
        W_U: Float[Tensor, "d vocab"],
        *,
        ridge: float | None = None,
        tokens: Population = None,
        bias: Float[Tensor, " vocab"] | None = None,
        tokenizer: Any = None,
        source: str = "tensor",
    ) -> Self:
        """Fits the metric of an unembedding matrix.

        Args:
            W_U: The unembedding, `[d_model, d_vocab]`.
            ridge: A positive number to add to the covariance's diagonal. None is the exact fit.
            tokens: The population that the covariance is taken over. None is every column.
            bias: The head's bias. It enters readings, but not the metric.
            tokenizer: Needed to name tokens by their text. Token IDs need none.
            source: A name for the weights, shown in messages.

        Returns:
            The geometry.

        Example:
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.concept([(0, 3)]).intervention().raw.tolist()
            [2.0, 4.0]
        """
        return cls._fit_head(torch.as_tensor(W_U), bias, tokenizer, source, ridge, tokens)

    @classmethod
    def from_hf(
        cls,
        model: Any,
        tokenizer: Any = None,
        *,
        ridge: float | None = None,
        tokens: Population = None,
    ) -> Self:
        """Fits the head of a Hugging Face causal model, and leaves the model as it is.

        Args:
            model: A model whose logits are a linear map of its final norm's output. Any other is
                rejected.
            tokenizer: Needed to name tokens by their text.
            ridge: As in `fit`.
            tokens: As in `fit`.

        Returns:
            The geometry.

        Example:
            >>> from transformers import GPT2Config, GPT2LMHeadModel
            >>> model = GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1))
            >>> RepresentationGeometry.from_hf(model).basis.d_model
            12
        """
        adapter = HeadAdapter(model)
        adapter.verify(force=True)
        return cls._from_verified_adapter(adapter, tokenizer, ridge, tokens)

    @classmethod
    def from_bridge(
        cls, model: Any, *, ridge: float | None = None, tokens: Population = None
    ) -> Self:
        """Fits the head of a TransformerBridge, with the Bridge's tokenizer.

        Args:
            model: A Bridge without compatibility processing.
            ridge: As in `fit`.
            tokens: As in `fit`.

        Returns:
            The geometry.

        Example:
            >>> from geomhooks.models.synthetic import planted
            >>> RepresentationGeometry.from_bridge(planted().model).basis.d_model
            48
        """
        return cls.from_hf(model, ridge=ridge, tokens=tokens)

    @classmethod
    def from_checkpoint(
        cls,
        name_or_folder: PathLike,
        *,
        ridge: float | None = None,
        tokens: Population = None,
        revision: str | None = None,
    ) -> Self:
        """Fits the head that `from_pretrained` would load, without loading the rest of the model.

        Args:
            name_or_folder: A safetensors checkpoint or PEFT adapter, on the Hugging Face Hub or in
                a directory. Only the shard that holds the head is downloaded.
            ridge: As in `fit`.
            tokens: As in `fit`.
            revision: A branch, tag or commit on the Hub.

        Returns:
            The geometry, with the checkpoint's `tokenizer.json` or `tekken.json`, if it has one.

        Example:
            >>> from tempfile import TemporaryDirectory
            >>> from transformers import GPT2Config, GPT2LMHeadModel
            >>> with TemporaryDirectory() as directory:
            ...     GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1)).save_pretrained(directory)
            ...     RepresentationGeometry.from_checkpoint(directory).basis.d_vocab
            50257
        """
        checkpoint = Checkpoint(name_or_folder, revision)
        weight, bias = read_unembedding(checkpoint)
        tokenizer = checkpoint.read_tokenizer()
        return cls._fit_head(weight.T, bias, tokenizer, checkpoint.source, ridge, tokens)

    @classmethod
    def _from_verified_adapter(
        cls,
        adapter: HeadAdapter,
        tokenizer: Any,
        ridge: float | None = None,
        tokens: Population = None,
    ) -> Self:
        """As `from_hf`, for a model that has already been verified."""
        head, source, tokenizer = adapter.head, adapter.source, adapter.get_tokenizer(tokenizer)
        return cls._fit_head(head.weight.T, head.bias, tokenizer, source, ridge, tokens, head)

    @classmethod
    def _fit_head(
        cls,
        W_U: Tensor,
        bias: Tensor | None,
        tokenizer: Any,
        source: str,
        ridge: float | None,
        tokens: Population,
        head: nn.Module | None = None,
    ) -> Self:
        """As `fit`. With `head`, the module that owns `W_U`, a fit of all tokens is cached."""
        ridge = validate_ridge(ridge)
        weight, bias = covariance.copy_head(W_U, bias)
        basis, tokenizer_json = create_basis(weight, bias, source), serialize_tokenizer(tokenizer)
        if tokens is not None:
            resolve_token = partial(_resolve_token, tokenizer_json, basis.d_vocab)
            buffers = covariance.fit_covariance(weight, resolve_token_ids(tokens, resolve_token))
        elif head is not None:
            buffers = covariance.fit_covariance_cached(weight, basis.fingerprint, head)
        else:
            buffers = covariance.fit_covariance(weight)
        return cls({"weight": weight, "bias": bias} | buffers, basis, ridge, tokenizer_json)

    def refit(self, *, ridge: float | EllipsisType | None = ..., tokens: Population = None) -> Self:
        """A geometry of the same weights with another ridge or population.

        Args:
            ridge: The new ridge, or None for an exact fit. Left out, it stays as it is.
            tokens: The new population. Left out, it stays, and the eigendecomposition is reused.

        Returns:
            A new geometry. This one is unchanged.

        Example:
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.refit(ridge=0.5).diagnostics.condition_number
            2.0
        """
        ridge = self.ridge if ridge is ... else validate_ridge(ridge)
        buffers = dict(self.named_buffers())
        if tokens is not None:
            buffers |= covariance.fit_covariance(
                self.weight, resolve_token_ids(tokens, self.token_id)
            )
        return type(self)(buffers, self.basis, ridge, self.tokenizer_json)

    @property
    def diagnostics(self) -> covariance.Diagnostics:
        """Population, precision, rank threshold, conditioning and regularization."""
        unreachable_count = int((self.population & ~self._get_reachable_mask()).sum())
        return covariance.Diagnostics(
            population=int(self.population.sum()),
            unreachable_tokens=None if self.tokenizer_json is None else unreachable_count,
            precision="float64",
            weight_dtype=str(self.weight.dtype).removeprefix("torch."),
            covariance_trace=self.covariance.trace().item(),
            eigenvalue_min=self.eigenvalues[0].item(),
            eigenvalue_max=self.eigenvalues[-1].item(),
            rank=covariance.compute_rank(self.eigenvalues),
            rank_threshold=self.eigenvalues[-1].item() / covariance.MAX_CONDITION_NUMBER,
            condition_number=self._condition_number,
            ridge=self.ridge,
        )

    def token_id(self, token: Token) -> int:
        """The column of `W_U` that a token names.

        Args:
            token: An ID of any integer type, or a string that is exactly one token as it is spelled
                in mid-sentence, such as `" king"`.

        Returns:
            The token's ID.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> from geomhooks.models.synthetic import planted
            >>> RepresentationGeometry.from_bridge(planted().model).token_id(" bapos")
            2
        """
        return _resolve_token(self.tokenizer_json, self.basis.d_vocab, token)

    def spell(self, *ids: int) -> str:
        """The text of tokens as they read in mid-sentence.

        Args:
            *ids: Token IDs, as Python, NumPy or PyTorch integers.

        Returns:
            Their text, with `<id N>` for a token that no tokenizer spells.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> from geomhooks.models.synthetic import planted
            >>> RepresentationGeometry.from_bridge(planted().model).spell(*torch.tensor([0, 2]))
            ' bapo bapos'
        """
        return decode_tokens(self.tokenizer_json, *ids)

    def unembeddings(self, tokens: Iterable[Token]) -> Measurement:
        """The tokens' own columns of `W_U`. They are not an estimate of any category's vector.

        Args:
            tokens: Strings or IDs.

        Returns:
            One measurement for each token, as `[token, d_model]`.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.unembeddings([1, 3]).raw.tolist()
            [[2.0, 0.0], [2.0, 1.0]]
        """
        ids = resolve_token_ids(tokens, self.token_id)
        return Measurement(self.weight[ids].double(), self.basis, tokens=frozenset(ids))

    def screen(self, pairs: Pairs) -> tuple[list[tuple[int, int]], list[RejectedPair]]:
        """Separates the pairs that `concept` takes from those that it would reject.

        Args:
            pairs: `(lo, hi)` pairs of strings or IDs.

        Returns:
            The usable pairs as token IDs, and the others, each with its origin and reason.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> usable, rejected = geometry.screen([(0, 1), (1, 0)])
            >>> usable, rejected[0].reason
            ([(0, 1)], 'reversed duplicate of pair 0')
        """
        return screen_pairs(pairs, self.token_id, self)

    def concept(self, pairs: Pairs, name: str | None = None) -> ConceptDirection:
        """The mean direction from each pair's first token (lo) to its second (hi).

        Args:
            pairs: `(lo, hi)` pairs of strings or IDs. One error lists all that are unusable.
            name: The concept's name. By default it is made from the first pair.

        Returns:
            The concept.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.concept([(0, 1), (2, 3)], "width").measurement.raw.tolist()
            [2.0, 0.0]
        """
        usable, rejected = self.screen(pairs)
        operation = f"concept {name!r}" if name else "concept"
        remedy = "To use only the others, pass geometry.screen(pairs)[0]."
        raise_for_rejected(rejected, operation, remedy)
        if not usable:
            raise GeometryError(f"{operation} needs at least one (lo, hi) pair.")
        name = name or "->".join(self.spell(i).strip() for i in usable[0])
        return build_concept(self, usable, name, self.tokenizer_json, self.spell)

    def concept_from_words(
        self, words: str | Iterable[str], name: str | None = None
    ) -> WordDirection:
        """The direction of some words or phrases, as people type them. They need no counterparts.

        Args:
            words: From one to 10,000, in any case and language, and of any number of tokens. One
                that starts with a space keeps its case.
            name: The concept's name. By default it is the first word.

        Returns:
            The concept. Its `table()` shows the tokens that each word became.

        Example:
            >>> from geomhooks.models.synthetic import planted
            >>> geometry = RepresentationGeometry.from_bridge(planted().model)
            >>> geometry.concept_from_words(["bapo", "Bapa", "faro mitos"])
            WordDirection('bapo', 3 words, not counterfactual, 'synthetic')
        """
        words = validate_words(words)
        if self.tokenizer_json is None:
            raise GeometryError("concept_from_words needs a geometry with a fast tokenizer.")
        encode = partial(load_vocabulary(self.tokenizer_json).encode_word, self.basis.d_vocab)
        by_case: dict[str, str] = {}
        for word in words:
            by_case.setdefault(word if word.startswith(" ") else word.casefold(), word)
        by_tokens: dict[tuple[int, ...], str] = {}
        for word in by_case.values():
            by_tokens.setdefault(sum(tokenize_word(word, encode), ()), word)
        name = name or words[0].strip()
        return build_word_concept(self, by_tokens, name, self.tokenizer_json, self.spell)

    def expand(
        self, concept: ConceptDirection, *, exclude: Iterable[Token] = ()
    ) -> ConceptDirection:
        """Searches the vocabulary for a concept's other pairs. It warns if it finds none.

        Args:
            concept: A concept from a few pairs. Three are usually enough.
            exclude: Tokens that no found pair may have, such as those that you will test on.

        Returns:
            A concept of the `given` pairs and the `found` ones. Read its `table()`: some are wrong.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> from geomhooks.models.synthetic import planted
            >>> model, concepts, _ = planted()
            >>> geometry = RepresentationGeometry.from_bridge(model)
            >>> geometry.expand(geometry.concept(concepts["plural"][:3], "plural"))
            ConceptDirection('plural', 3 given and 797 found pairs, 'synthetic')
        """
        reject_objectives(concept, "expand")
        if not isinstance(concept, ConceptDirection):
            raise GeometryError(
                f"expand takes a concept of token pairs, not a {type(concept).__name__}. "
                "Build one with geometry.concept(pairs)."
            )
        self.basis.require_equal(concept.basis, "expand")
        given, allowed = concept.given, self._get_reachable_mask()
        allowed[resolve_token_ids(exclude, self.token_id)] = False
        found, weights, reason = find_pairs(self, given, allowed)
        if reason:
            message = f"expand found no other pairs of {concept.name!r}: {reason}."
            warnings.warn(f"{message} {NO_PAIRS_FOUND_ADVICE}", stacklevel=2)
        pairs = given + found
        expansion = Expansion(len(given), (1.0,) * len(given) + weights, reason)
        return build_concept(self, pairs, concept.name, self.tokenizer_json, self.spell, expansion)

    def contrast(
        self, lo: Intervention, hi: Intervention, name: str | None = None
    ) -> ContrastDirection:
        """The direction from one set of texts to another, for a concept that has no token pairs.

        It includes every other difference between the sets, so keep them alike in other ways.

        Args:
            lo: The `activations` of texts that should read low. `pool="mean"` suits sentences.
            hi: The `activations` of other texts, which should read high.
            name: The concept's name.

        Returns:
            The contrast. Its intervention is the difference of means, and is not metric-derived.

        Example:
            >>> from geomhooks import activations
            >>> from geomhooks.models.synthetic import planted
            >>> model, _, texts = planted()
            >>> geometry = RepresentationGeometry.from_bridge(model)
            >>> h = activations(model, geometry, texts[:7], pool="mean")
            >>> geometry.contrast(h[:3], h[3:], "mood")
            ContrastDirection('mood', estimated from 3 + 4 contexts, 'synthetic')
        """
        return build_contrast(self, lo, hi, name, self.tokenizer_json)

    def top_tokens(self, v: Intervention, k: int = 10) -> Table[TopToken]:
        """The tokens that a vector promotes most, followed by those that it suppresses most.

        Args:
            v: One intervention, such as `concept.intervention(shift=1.0)`.
            k: How many tokens to give at each end.

        Returns:
            A list that prints as a table, and that `pandas.DataFrame` takes. Each row has `token`,
            `id` and `change`: its logit's change minus the population's mean. The highest is first.

        Example:
            >>> from geomhooks import RepresentationGeometry
            >>> geometry = RepresentationGeometry.fit([[0.0, 2, 0, 2], [0, 0, 1, 1]])
            >>> geometry.top_tokens(geometry.intervention([1.0, 2]), k=1)
            token     id  change
            '<id 3>'  3   2.00
            '<id 0>'  0   -2.00
        """
        if require_intervention(v, "top_tokens").raw.ndim != 1:
            raise GeometryError(f"top_tokens takes one vector, not {v}. Choose one with v[i].")
        self.basis.require_equal(v.basis, "top_tokens")
        k, changes = require_integer(k, "top_tokens: k", 1), self.logit_bias(v)
        changes -= changes[self.population].mean()
        ids = self._get_reachable_mask().nonzero()[:, 0]
        sorted_ids = ids[changes[ids].argsort(descending=True, stable=True)].tolist()
        top_ids = dict.fromkeys(sorted_ids[:k] + sorted_ids[-k:])  # The two ends may overlap.
        rows = [TopToken(self.spell(i), i, changes[i].item()) for i in top_ids]
        return Table(rows, quoted=("token",))

    def describe(self) -> dict[str, object]:
        return {"basis": self.basis, **asdict(self.diagnostics)}

    def extra_repr(self) -> str:
        size = f"{self.basis.d_model} x {self.basis.d_vocab}"
        condition = f"condition={self._condition_number:.3g}"
        return f"{self.basis.source!r}, {size}, ridge={self.ridge}, {condition}"

    # A state dict has the fields as well as the buffers, so that the two stay consistent.
    def get_extra_state(self) -> Tensor:
        data = bytearray(encode_fields(self._get_fields()), "ascii")
        return torch.frombuffer(data, dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        fields = decode_fields(state.cpu().numpy().tobytes())
        self.basis, self.tokenizer_json = fields["basis"], fields["tokenizer"]
        self._set_ridge(fields["ridge"])

    def _get_fields(self) -> State:
        return {"basis": self.basis, "ridge": self.ridge, "tokenizer": self.tokenizer_json}

    def _to_state(self) -> State:
        return dict(self.named_buffers()) | self._get_fields()

    @classmethod
    def _from_state(cls, state: State) -> Self:
        buffers = {name: value for name, value in state.items() if isinstance(value, Tensor)}
        return cls(buffers, state["basis"], state["ridge"], state["tokenizer"])

    def _get_reachable_mask(self) -> Bool[Tensor, " vocab"]:
        """The tokens that the tokenizer can produce, or all of them without a tokenizer."""
        if self.tokenizer_json is None:
            return torch.ones_like(self.population)
        ids = np.fromiter(load_vocabulary(self.tokenizer_json).ids, np.int64)
        return torch.from_numpy(np.isin(np.arange(self.basis.d_vocab), ids)).to(self.weight.device)


def _resolve_token(tokenizer_json: str | None, d_vocab: int, token: Token) -> int:
    if isinstance(token, str):
        if tokenizer_json is None:
            raise GeometryError(f"{token!r} needs a tokenizer: pass a fast one, or use token IDs")
        token = load_vocabulary(tokenizer_json).token_id(token)
    try:
        token = to_token_id(token)
    except GeometryError:
        raise GeometryError(f"{token!r} is neither a string nor a token ID") from None
    if not 0 <= token < d_vocab:
        raise GeometryError(f"token ID {token} is outside 0 to {d_vocab - 1}")
    return token


def _unshare_buffers(geometry: RepresentationGeometry, state: Any, prefix: str, *_: Any) -> None:
    """Copies the buffers, which `refit` shares, before `load_state_dict` overwrites them."""
    for name, buffer in list(geometry.named_buffers()):
        dtype = state.get(prefix + name, buffer).dtype
        geometry.register_buffer(name, buffer.to(dtype, copy=True))
