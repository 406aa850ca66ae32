"""The built-in pairs and contexts, read with `csv` and not with the package's readers."""

import csv
from collections import Counter
from pathlib import Path

import pytest

BUILTIN_DIRECTORY = Path(__file__).parents[2] / "geomhooks" / "data" / "builtin"
CONCEPTS = [
    "gender",
    "plural",
    "past",
    "gerund",
    "third-person",
    "comparative",
    "superlative",
    "adverb",
    "negation",
    "agent",
    "capitalized",
    "capital-city",
    "nationality",
    "english-french",
    "sentiment",
    "british-spelling",
]


def read_rows(name):
    with (BUILTIN_DIRECTORY / name).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def get_pairs(concept):
    return [(lo, hi) for name, lo, hi in read_rows("concepts.csv")[1:] if name == concept]


def get_words(concept):
    return [word for pair in get_pairs(concept) for word in pair]


def test_files_have_expected_headers():
    assert read_rows("concepts.csv")[0] == ["concept", "lo", "hi"]
    assert read_rows("contexts.csv")[0] == ["concept", "text"]


def test_concepts_are_in_expected_order():
    assert list(dict.fromkeys(row[0] for row in read_rows("concepts.csv")[1:])) == CONCEPTS


@pytest.mark.parametrize("concept", CONCEPTS)
def test_pair_count(concept):
    assert (40 if concept == "gender" else 45) <= len(get_pairs(concept)) <= 60


@pytest.mark.parametrize("concept", CONCEPTS)
def test_words_are_alphabetic_and_unique(concept):
    counts = Counter(get_words(concept))
    assert [word for word in counts if not word.isalpha()] == []
    assert [word for word, count in counts.items() if count > 1] == []


def test_context_counts():
    counts = Counter(concept for concept, _ in read_rows("contexts.csv")[1:])
    assert counts == {**dict.fromkeys(CONCEPTS, 12), "general": 112}


def test_contexts_are_distinct_and_trimmed():
    texts = [text for _, text in read_rows("contexts.csv")[1:]]
    assert len(set(texts)) == len(texts) == 304
    assert [text for text in texts if text != text.strip()] == []
    assert [text for text in texts if not 5 <= len(text.split()) <= 30] == []


@pytest.mark.pretrained
def test_contexts_raise_probability_of_their_concept():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    labels, texts = zip(*read_rows("contexts.csv")[1:], strict=True)
    batch = tokenizer(list(texts), padding=True, return_tensors="pt")
    with torch.inference_mode():
        # Unembed only each last position: logits for all of them would take about a gigabyte.
        hidden = model.model(**batch, use_cache=False).last_hidden_state
        last = hidden[torch.arange(len(texts)), batch["attention_mask"].sum(1) - 1]
        probabilities = model.lm_head(last).softmax(-1)

    weak_concepts = []
    for concept in CONCEPTS:
        encoded = tokenizer([" " + word for word in get_words(concept)], add_special_tokens=False)
        mass = probabilities[:, [ids[0] for ids in encoded["input_ids"] if len(ids) == 1]].sum(1)
        specific = mass[[label == concept for label in labels]].mean().item()
        general = mass[[label == "general" for label in labels]].mean().item()
        print(f"{concept}: {specific:.3f} in its own contexts, {general:.3f} in general ones")
        if specific < max(0.2, 3 * general):
            weak_concepts.append(concept)
    assert weak_concepts == []


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-160m"]
)
def test_sentiment_and_spelling_words_are_single_tokens(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    words = get_words("sentiment") + get_words("british-spelling")
    assert [word for word in words if len(tokenizer.tokenize(" " + word)) != 1] == []
