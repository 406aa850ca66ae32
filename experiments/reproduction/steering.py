"""The experiments that edit: Equation 4.1, the controlled sweep, and its sensitivity."""

import numpy as np
import pandas as pd
import torch

from experiments.reproduction import protocol, reference
from experiments.reproduction.reading import Rows
from experiments.reproduction.study import Study
from geomhooks import Intervention, Results, Steer, attach

COMPARED = ["kl", "off_target_kl", "off_target", "kl_vs_raw", "off_target_kl_vs_raw"]


def _unit_steps(study: Study, name: str, tokens: set[int]) -> dict[str, Intervention]:
    """Equation 4.1 at alpha 1, and the raw direction with the same effect on the same pairs."""
    concept = study.geometry.concept(study.without(name, tokens))
    g, metric = concept.measurement, concept.intervention() / concept.whitened.norm()
    raw = study.geometry.intervention(g.raw)
    return {"metric": metric, "raw": raw * (g @ metric) / (g @ raw)}


def _live(study: Study, prompt: str, step: Intervention) -> torch.Tensor:
    """Log-probabilities of the next token through the live hook, a row for each alpha."""
    ids = study.tokenizer([prompt] * len(protocol.ALPHAS), return_tensors="pt").input_ids
    with attach(study.model, Steer(step, protocol.ALPHAS)):
        return study.model(ids.to(study.device)).logits[:, -1].double().log_softmax(1)


def top_tokens(study: Study) -> Rows:
    held = {study.geometry.token_id(word) for word in (" king", " queen")}
    for method, step in _unit_steps(study, "male - female", held).items():
        for prompt in protocol.PROMPTS:
            for alpha, log_p in zip(protocol.ALPHAS, _live(study, prompt, step), strict=True):
                top = ", ".join(
                    repr(study.geometry.spell(i)) for i in log_p.topk(3).indices.tolist()
                )
                yield {"method": method, "prompt": prompt, "alpha": alpha, "top": top}


def arrows(study: Study) -> Rows:
    """Changes at the largest alpha. They are the same in every context, so one prompt serves."""
    for name, quadruples in protocol.QUADRUPLES.items():
        for words in quadruples:
            tokens = [f" {word}" for word in words.split()]
            usable, rejected = study.geometry.screen([tokens[:2], tokens[2:]])
            if rejected:
                continue
            (lo, hi), (other, last) = usable
            for method, step in _unit_steps(study, name, {lo, hi, other, last}).items():
                log_p = _live(study, protocol.PROMPTS[0], step)
                change = (log_p[-1] - log_p[0]).tolist()
                row = {"concept": name, "quadruple": words, "method": method}
                yield row | {
                    "target": change[hi] - change[lo],
                    "off_target": change[other] - change[lo],
                }


def compared(results: Results) -> pd.DataFrame:
    """For each concept and method: the held-out change a nat, and the costs at equal effect."""
    carried = results.matrix.query("concept == measured").drop(columns="measured")
    bounds = ["off_target_kl_vs_raw_low", "off_target_kl_vs_raw_high"]
    matched = results.matched[["concept", "method", *COMPARED, *bounds]]
    return carried.merge(matched, how="left").merge(
        results.concepts[["concept", "pairs", "p_value"]]
    )


def controlled(study: Study) -> Rows:
    every = {name: concept.pairs for name, concept in study.concepts.items()}
    experiment = study.experiment(every, shifts=[2])
    results = experiment.run(study.model, study.tokenizer, geometry=study.geometry)
    at_shift = results.summary[["concept", "method", "kl", "flip_rate"]]
    table = compared(results).merge(
        at_shift, on=["concept", "method"], suffixes=("", "_at_shift_2")
    )
    yield from table.assign(live=results.manifest["live_check"]["max_difference"]).to_dict(
        "records"
    )


def verbs(study: Study) -> Rows:
    concepts = reference.concepts(study.folder, "dual_steering")
    experiment = study.experiment(concepts, shifts=protocol.VERB_SHIFTS, draws=1, screen=True)
    results = experiment.run(study.model, study.tokenizer, geometry=study.geometry)
    table = results.summary.filter(regex="concept|method|shift|^target$|ratio$|off_target_kl|mass$")
    yield from table.merge(results.concepts[["concept", "pairs"]]).to_dict("records")


def sensitivity(study: Study) -> Rows:
    """One factor changes at a time."""
    model, tokenizer, geometry = study.model, study.tokenizer, study.geometry
    mean = geometry.diagnostics.covariance_trace / geometry.basis.d_model
    known = min(len(tokenizer), geometry.basis.d_vocab)
    rng = np.random.default_rng(protocol.SEED)
    populations = {
        "without padding": range(known),
        "frequent 10,000": range(10_000),  # BPE numbers its tokens about in order of frequency.
        "random half": rng.permutation(known)[: known // 2].tolist(),
        "random 5,000": rng.permutation(known)[:5_000].tolist(),
    }
    light, ridges = study.light(), [None, *(mean * ridge for ridge in protocol.RIDGES)]
    labels = [("default", "default"), *(("ridge", f"{ridge:g}") for ridge in protocol.RIDGES)]
    runs = dict(
        zip(labels, light.sensitivity(model, tokenizer, ridges=ridges).values(), strict=True)
    )
    for (name, _), results in light.sensitivity(model, tokenizer, populations=populations).items():
        runs["population", name] = results
    for dtype in ("float64", "bfloat16"):
        runs["dtype", dtype] = light.run(study.load(getattr(torch, dtype)), tokenizer)
    bos = not runs[labels[0]].manifest["contexts"]["prepended_ids"]
    others = {("BOS", "added" if bos else "none"): study.light(prepend_bos=bos)}
    others |= {("seed", str(seed)): study.light(seed=seed) for seed in (1, 2)}
    runs |= {label: e.run(model, tokenizer, geometry=geometry) for label, e in others.items()}
    for (factor, level), results in runs.items():
        table = compared(results).query("method == 'metric'")
        table = table[["concept", "change", "off_target_kl", "off_target_kl_vs_raw"]]
        yield from table.assign(factor=factor, level=level).to_dict("records")


def pair_counts(study: Study) -> Rows:
    """Nested training sets against ten fixed held-out pairs, for concepts that have enough."""
    rng, train, held = np.random.default_rng(protocol.SEED), {}, {}
    for name, concept in study.claimed.items():
        test = rng.permutation(concept.pairs)[:10].tolist()
        rest = rng.permutation(study.without(name, {i for pair in test for i in pair})).tolist()
        if len(rest) >= max(protocol.PAIR_COUNTS):
            for count in protocol.PAIR_COUNTS:
                train[f"{count}:{name}"], held[f"{count}:{name}"] = rest[:count], test
    results = study.light(train, held_out=held).run(
        study.model, study.tokenizer, geometry=study.geometry
    )
    table = compared(results)[
        ["concept", "method", "change", "off_target_kl", "off_target_kl_vs_raw"]
    ]
    for row in table.to_dict("records"):
        count, name = row["concept"].split(":")
        yield row | {"concept": name, "training_pairs": count}
