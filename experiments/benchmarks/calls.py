"""Public calls on small and large inputs, each against the least work that its job needs."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy.stats import rankdata

import geomhooks
from experiments.benchmarks.timing import Row, memory, race
from geomhooks import MultiObjectiveGeometry, Record, RepresentationGeometry, attach

LANGUAGE_MODEL, CLASSIFIER = "openai-community/gpt2", "dslim/bert-base-NER"
TEXTS = geomhooks.builtin_contexts()
Job = Callable[[], object]


def versus(call: str, ours: Job, against: str, least: Job, rounds: int = 5) -> Row:
    seconds = race({"ours": ours, "least": least}, rounds)
    ratio = seconds["ours"] / seconds["least"]
    return {"call": call, "ms": 1e3 * seconds["ours"], "against": against, "ratio": ratio}


def one_pass(model: Any, tokenizer: Any, texts: list[str]) -> None:
    in_order = sorted(tokenizer(texts).input_ids, key=len)
    for start in range(0, len(in_order), 32):
        batch = tokenizer.pad({"input_ids": in_order[start : start + 32]}, return_tensors="pt")
        model.base_model(**batch, use_cache=False)


def of_tokens(geometry: RepresentationGeometry) -> Iterator[Row]:
    weight, whitening = geometry.weight, geometry.whitening

    def whitened(ids: torch.Tensor) -> torch.Tensor:
        return weight[ids].double() @ whitening

    def whitened_differences(pairs: torch.Tensor) -> torch.Tensor:
        return (weight[pairs[:, 1]] - weight[pairs[:, 0]]).double() @ whitening

    for count in (3, 2000):
        pairs = torch.arange(2 * count).view(count, 2)
        ours, least = (
            partial(geometry.concept, pairs.tolist()),
            partial(whitened_differences, pairs),
        )
        yield versus(f"`concept` of {count:,} pairs", ours, "whitening the differences", least)
    v = geometry.concept([(0, 1)]).intervention(1)
    yield versus(
        "`top_tokens`",
        partial(geometry.top_tokens, v),
        "one float32 product and a sort",
        lambda: (weight @ v.raw.float()).sort(),
    )
    sets = torch.randint(len(weight), (200, 4), generator=torch.manual_seed(0))
    yield versus(
        "`categorical_null(4)`",
        partial(geometry.categorical_null, 4),
        "one batched whitening and SVD",
        lambda: torch.linalg.svdvals(whitened(sets)),
    )


def of_files(geometry: RepresentationGeometry, folder: Path) -> Iterator[Row]:
    ours, plain = folder / "ours.safetensors", folder / "plain.safetensors"

    def through_ours() -> None:
        geometry.save(ours)
        RepresentationGeometry.load(ours)

    def through_safetensors() -> None:
        save_file(dict(geometry.named_buffers()), plain)
        for mapped in load_file(plain).values():
            mapped.clone()

    yield versus("a geometry's `save` and `load`", through_ours, "safetensors", through_safetensors)


def of_activations(geometry: RepresentationGeometry) -> Iterator[Row]:
    concept, rng = geometry.concept([(0, 1)]), np.random.default_rng(0)
    readers = geometry.random_concepts(1).raw

    def ranks(h: torch.Tensor) -> None:
        """The work of 200 random concepts' AUROCs, and of 999 resampled ones."""
        readings = (readers @ h.T).numpy()
        rankdata(readings, axis=1)
        rankdata(rng.choice(readings[0], (999, len(h))), axis=1)

    for count in (32, 4000):
        h = torch.from_numpy(rng.standard_normal((count, geometry.basis.d_model)))
        lo, hi = map(geometry.intervention, h.chunk(2))
        ours = partial(geomhooks.separation, geometry, [concept], lo, hi)
        against = "ranking each resample and random concept"
        yield versus(f"`separation` of {count:,} contexts", ours, against, partial(ranks, h), 3)


def of_texts(call: Callable, model: Any, geometry: Any, tokenizer: Any) -> Iterator[Row]:
    for count, rounds in ((4, 3), (96, 3)):
        ours = partial(call, model, geometry, TEXTS[:count], tokenizer)
        least = partial(one_pass, model, tokenizer, TEXTS[:count])
        yield versus(f"`{call.__name__}` on {count} texts", ours, "a trunk pass", least, rounds)


def of_recordings(steps: int = 5000, rows: int = 8) -> Iterator[Row]:
    """On a tiny model, where what `Record` adds is not hidden by the layers."""
    sizes: Any = {"vocab_size": 200, "n_embd": 16, "n_layer": 1, "n_head": 1, "n_positions": steps}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    geometry = RepresentationGeometry.from_hf(model)
    reader = Record(*(geometry.concept([(1, token)]) for token in range(2, 6)))

    def decode() -> None:
        ids, cache = torch.ones(rows, steps, dtype=torch.long), None
        for step in range(1, steps + 1):
            output = model(ids[:, :1], attention_mask=ids[:, :step], past_key_values=cache)
            cache = output.past_key_values

    def record() -> None:
        with attach(model, reader):
            decode()

    decode()  # The first run also pays for the memory of the growing cache.
    before = memory("VmRSS")
    row = versus(f"`Record` over {steps:,} steps at batch {rows}", record, "no hook", decode, 1)
    yield row | {"call": f"{row['call']} (+{1e3 * (memory('VmRSS') - before):.0f} MB)"}

    reader.clear()
    with attach(model, reader):
        model(torch.randint(1, 200, (128, 512), generator=torch.manual_seed(0)))
    frame = reader.frame()
    yield versus(
        f"`Record.frame` of {len(frame):,} lines",
        reader.frame,
        "pandas' `take` of as many",
        partial(frame.take, np.arange(len(frame))[::-1]),
    )


def rows() -> Iterator[Row]:
    with torch.no_grad(), TemporaryDirectory() as folder:
        yield from of_recordings()
        model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
        tokenizer.pad_token = tokenizer.eos_token
        geometry = RepresentationGeometry.from_hf(model, tokenizer)
        yield from of_tokens(geometry)
        yield from of_files(geometry, Path(folder))
        yield from of_activations(geometry)
        yield from of_texts(geomhooks.activations, model, geometry, tokenizer)

        model = transformers.AutoModelForTokenClassification.from_pretrained(CLASSIFIER)
        tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)
        head = MultiObjectiveGeometry.from_hf(model)
        for call in (geomhooks.score_correlation, geomhooks.push_effects):
            yield from of_texts(call, model, head, tokenizer)
