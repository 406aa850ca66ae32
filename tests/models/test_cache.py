"""The in-place cache holds what the cache of transformers holds."""

import pytest
import torch
from transformers import DynamicCache, GPT2Config

from geomhooks.models.decoding import create_preallocated_cache


@pytest.mark.parametrize("seed", range(10))
def test_preallocated_cache_matches_dynamic_cache(seed):
    torch.manual_seed(seed)
    config, texts = GPT2Config(n_layer=1), 2
    caches = create_preallocated_cache(config, 6, 12), DynamicCache(config=config)
    for added in (4, *[1] * 8):
        keys, values = torch.randn(texts, 2, added, 5), torch.randn(texts, 2, added, 3)
        ours, usual = (cache.update(keys, values, 0) for cache in caches)
        assert all(map(torch.equal, ours, usual))
        parents = torch.randint(texts, (int(torch.randint(1, 7, ())),))
        for cache in caches:
            cache.reorder_cache(parents)
        texts = len(parents)
