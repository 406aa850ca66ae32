"""Samples next tokens, with noise that depends only on the seed, the prompt and the step."""

from collections.abc import Sequence

import torch
import xxhash
from jaxtyping import Float, Int
from torch import Tensor

from geomhooks.stats.bootstrap import create_rng


class TokenSampler:
    """Samples `argmax(p / noise)` with exponential noise, which is the Gumbel-max trick.

    All conditions use the same noise for a prompt and a step. Their texts therefore diverge only
    where an edit matters, and almost never through rounding.
    """

    def __init__(
        self, seed: int, temperature: float, top_p: float, vocab_size: int, device: torch.device
    ) -> None:
        self._seed, self._temperature, self._top_p = seed, temperature, top_p
        token_keys = create_rng(seed, "tokens").integers(-(2**63), 2**63, vocab_size)
        self._token_keys = torch.from_numpy(token_keys).to(device)

    def create_noise(self, prompt_keys: Sequence[object], step: int) -> Float[Tensor, "n vocab"]:
        """Exponential variates that are the same on every device and in every batch."""
        seeds = (repr((self._seed, key, step)).encode() for key in prompt_keys)
        odd_numbers = [(xxhash.xxh3_64_intdigest(seed) - 2**63) | 1 for seed in seeds]
        multipliers = torch.tensor(odd_numbers, device=self._token_keys.device)
        # A random key times a random odd number is uniform modulo 2**64.
        uniform = (multipliers[:, None] * self._token_keys).float().abs_().mul_(2.0**-63)
        return uniform.neg_().log1p_().neg_()

    def sample(
        self, log_probs: Float[Tensor, "text vocab"], noise: Float[Tensor, "text vocab"]
    ) -> Int[Tensor, " text"]:
        # Outside the dtype's range, a parameter would round to 0 or infinity and give NaN.
        tiny = torch.finfo(log_probs.dtype).tiny
        if self._temperature < tiny:
            return log_probs.max(-1).indices
        if self._temperature != 1:
            shifted = log_probs - log_probs.amax(-1, keepdim=True)
            log_probs = shifted.div_(min(self._temperature, 1 / tiny)).log_softmax(-1)
        probs = log_probs.exp()
        if self._top_p < 1:
            return _argmax_in_nucleus(probs / noise, probs, max(self._top_p, tiny))
        return (probs / noise).max(-1).indices


def _argmax_in_nucleus(
    scores: Float[Tensor, "text vocab"], probs: Float[Tensor, "text vocab"], top_p: float
) -> Int[Tensor, " text"]:
    """Top-p without a sort. A token is in the nucleus if likelier ones sum to less than `top_p`.

    A token outside it is rejected, along with all that are no likelier, and the next is tried.
    """
    tokens, rows = scores.max(-1).indices, torch.arange(len(probs), device=probs.device)
    while True:
        is_likelier = probs > probs.gather(1, tokens[rows, None])
        is_rejected = (probs * is_likelier).sum(-1) >= top_p
        if not is_rejected.any():
            return tokens
        rows, probs = rows[is_rejected], probs[is_rejected]
        scores = scores[is_rejected].where(is_likelier[is_rejected], -1)
        tokens[rows] = scores.max(-1).indices
