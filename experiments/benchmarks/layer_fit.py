"""fit_layer_vectors against a forward pass and against TransformerLens's JacobianLens."""

from collections.abc import Iterator
from typing import Any

import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.jacobian_lens import JacobianLens
from transformers import AutoModelForCausalLM, AutoTokenizer

from experiments.benchmarks.sweep import MODELS, padded_batches
from experiments.benchmarks.timing import Row, apart, contexts, memory, race
from geomhooks import RepresentationGeometry, fit_layer_vectors
from geomhooks.data import read_builtin_passages

WORDS = ["ocean", "sea", "waves"]
LENS_TOKEN_COUNT = 16  # The lens would take about ten minutes on all passages.


def load_concept(name: str) -> tuple[Any, Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    concept = RepresentationGeometry.from_hf(model, tokenizer).concept_from_words(WORDS)
    return model, tokenizer, concept


def measure_peak_memory(name: str, context_count: int) -> Row:
    model, tokenizer, concept = load_concept(name)
    texts = contexts(tokenizer, context_count, 32)
    fit_layer_vectors(model, concept, layers="all", contexts=texts)
    return {"peak": memory("VmHWM")}


def compare(name: str) -> Row:
    model, tokenizer, concept = load_concept(name)
    passages = read_builtin_passages()
    (batch,) = padded_batches(tokenizer(passages).input_ids)
    times = race(
        {
            "fit": lambda: fit_layer_vectors(model, concept, layers="all"),
            "trunk": torch.no_grad()(lambda: model.base_model(batch, use_cache=False)),
        },
        rounds=3,
    )
    bridge = TransformerBridge.boot_transformers(name, hf_model=model, device="cpu")
    text = tokenizer.decode(tokenizer(passages[0]).input_ids[:LENS_TOKEN_COUNT])
    options: Any = {"dim_batch": 32, "skip_first_positions": 1, "show_progress": False}
    times |= race(
        {
            "lens": lambda: JacobianLens.fit(bridge, [text], corpus="passage", **options),
            "one text": lambda: fit_layer_vectors(bridge, concept, layers="all", contexts=[text]),
        },
        rounds=1,
    )
    small, large = (apart(measure_peak_memory, name, count)["peak"] for count in (32, 320))
    return {
        "model": name.split("/")[1],
        "fit (s)": times["fit"],
        "fit / trunk pass": times["fit"] / times["trunk"],
        "`JacobianLens` / fit": times["lens"] / times["one text"],
        "peak, 32 texts (GB)": small,
        "peak, 320 texts (GB)": large,
    }


def rows() -> Iterator[Row]:
    return map(compare, MODELS)
