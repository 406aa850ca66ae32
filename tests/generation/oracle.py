"""Greedy decoding with one plain forward pass for each token."""

import torch


@torch.no_grad()
def decode_without_cache(model, prompt, token_count, eos_ids=()):
    ids = list(prompt)
    for _ in range(token_count):
        token = model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item()
        if token in eos_ids:
            break
        ids.append(token)
    return ids[len(prompt) :]
