"""Judges, scorers, invalid options and the chat template."""

import math

import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from geomhooks import Experiment, GeometryError
from geomhooks.models.scorers import ClassifierScorer, PerplexityScorer
from tests import tiny

TEMPLATE = "<s>King{{ messages[0].content }}</s>{% if add_generation_prompt %}Queen{% endif %}"


def create_model_and_tokenizer():
    """The tokenizer has every token of the model."""
    tokenizer = tiny.tokenizer()
    return tiny.model("llama", vocab_size=len(tokenizer)), tokenizer


def create_experiment(contexts=tiny.TEXTS, **options):
    return Experiment({"gender": tiny.GENDER}, contexts, methods=["metric"], shifts=[2], **options)


def save_classifier(directory, labels, **options):
    loader = transformers.AutoModelForSequenceClassification
    model = tiny.model("llama", loader=loader, id2label=dict(enumerate(labels)), **options)
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(directory)
    return model


def test_judge_scores_only_the_continuation_in_its_own_tokens():
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer("metaspace")
    passages = [("the king", " saw a queen"), ("a ca", "ts"), ("he saw", ""), ("a " * 99, "dog")]
    scores = PerplexityScorer((model, tokenizer), "cpu").compute_surprisal(passages, batch_size=3)
    assert [count for _, count in scores] == [3, 1, 0, 1]
    for (prompt, text), (nll, count) in zip(passages, scores, strict=True):
        ids = torch.tensor([tokenizer(prompt + text).input_ids[-64:]])
        labels = ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - count, -100)
        expected = count * model(ids, labels=labels).loss.item() if count else 0
        assert nll == pytest.approx(expected, rel=1e-5)


def test_judge_is_loaded_by_name_and_sets_perplexity(tmp_path):
    judge = tiny.model("gpt2"), tiny.tokenizer("metaspace")
    for part in judge:
        part.save_pretrained(tmp_path)
    results = create_experiment().generate(
        *create_model_and_tokenizer(), new_tokens=5, judge=str(tmp_path)
    )
    texts = results.texts.query("method == 'metric'")
    scores = PerplexityScorer(judge, "cpu").compute_surprisal(
        list(zip(texts.prompt, texts.text, strict=True)), 1
    )
    nll, tokens = map(sum, zip(*scores, strict=True))
    assert results.text_summary.perplexity[1] == pytest.approx(math.exp(nll / tokens), rel=1e-4)
    assert results.manifest["generation"]["judge"]["name"] == str(tmp_path)


@pytest.mark.parametrize(
    ("labels", "suffix", "get_score"),
    [
        (["bad", "good"], "", lambda logits: logits.softmax(-1)[1]),
        (["bad", "so-so", "good"], ":BAD", lambda logits: logits.softmax(-1)[0]),
        (["reward"], "", lambda logits: logits[0]),
    ],
)
def test_classifier_returns_label_probability(labels, suffix, get_score, tmp_path):
    model = save_classifier(tmp_path, labels)
    texts = [*tiny.TEXTS, "king " * 99 + "dog"]
    rows = [torch.tensor([tiny.tokenizer()(text).input_ids[-64:]]) for text in texts]
    unbatched = [get_score(model(ids).logits[0]).item() for ids in rows]
    classifier = ClassifierScorer(f"{tmp_path}{suffix}", "cpu")
    assert classifier(texts) == pytest.approx(unbatched, abs=1e-5)
    assert math.isfinite(classifier([""])[0])


def test_ambiguous_label_and_non_classifier_are_refused(tmp_path):
    save_classifier(tmp_path / "three", ["a", "b", "c"])
    for suffix in ("", ":d"):
        with pytest.raises(GeometryError, match=r"labels.*\['a', 'b', 'c'\]"):
            ClassifierScorer(f"{tmp_path / 'three'}{suffix}", "cpu")
    for part in create_model_and_tokenizer():
        part.save_pretrained(tmp_path / "causal")
    with pytest.raises(GeometryError, match="not a classifier"):
        ClassifierScorer(str(tmp_path / "causal"), "cpu")


@pytest.mark.parametrize("score_prompt", [False, True])
def test_scorer_adds_columns(score_prompt):
    scorers = {"size": lambda texts: torch.tensor([len(text) for text in texts])}
    model, tokenizer = create_model_and_tokenizer()
    results = create_experiment().generate(
        model, tokenizer, scorers=scorers, score_prompt=score_prompt
    )
    texts, summary = results.texts, results.text_summary
    assert set(texts.prompt) == set(tiny.TEXTS)
    assert list(texts.text) == [
        tokenizer.decode(list(map(int, t.split()))) for t in texts.token_ids
    ]
    inputs = texts.prompt + texts.text if score_prompt else texts.text
    assert list(texts["size"]) == list(map(len, inputs))
    means = texts.groupby("method", sort=False)["size"].mean()
    assert list(summary["size"]) == pytest.approx(list(means))
    assert summary.size_change[1] == pytest.approx(means["metric"] - means["unedited"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"new_tokens": 0}, "new_tokens.*not 0"),
        ({"temperature": -1}, "temperature.*not -1"),
        ({"top_p": 0}, "top_p.*not 0"),
        ({"prompts": 0}, "prompts.*not 0"),
        ({"only": ["tense"]}, "'tense'.*only="),
        ({"effect": "joy"}, "effect.*not 'joy'"),
        ({"limits": {"perplexity": 2}}, "limits.*not {'perplexity': 2}"),
        ({"limits": {"loops_change": math.nan}}, "loops_change.*finite"),
        ({"judge": 3}, "judge.*not 3"),
        ({"scorers": [len]}, "scorers.*dict"),
        ({"scorers": {"kl": len}}, "'kl'.*reserved"),
        ({"scorers": {"kl_ratio": len}}, "'kl_ratio'.*reserved"),
        ({"scorers": {"a": 3}}, "'a'.*function.*not 3"),
        ({"scorers": {"a": len}}, "'a'.*returned 2"),
        ({"scorers": {"a": lambda texts: [math.nan] * 2}}, "'a'.*finite number"),
        ({"scorers": {"a": lambda texts: [{"score": 1}] * 2}}, "'a'.*finite number"),
    ],
)
def test_invalid_option_is_refused_before_contexts_are_read(options, message):
    contexts = iter(tiny.TEXTS)
    with pytest.raises(GeometryError, match=message):
        create_experiment(contexts).generate(*create_model_and_tokenizer(), **options)
    assert list(contexts) == tiny.TEXTS


def test_chat_applies_template_with_one_bos_in_run_and_generate():
    model, tokenizer = create_model_and_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", None, [("<s>", 1)])
    messages = [" the king", " a cat" * 9]
    encoded = [tokenizer.encode(f"King{message}</s>Queen") for message in messages]
    assert all(row.count(1) == 1 for row in encoded)
    encoded[1] = encoded[1][:2] + encoded[1][-8:]  # The template's start stays.
    pre_encoded = create_experiment(encoded).generate(model, tokenizer, new_tokens=4)
    chat = create_experiment(messages, chat=True, max_tokens=10)
    assert chat.run(model, tokenizer).summary.equals(pre_encoded.summary)
    texts = chat.generate(model, tokenizer, new_tokens=4).texts
    assert texts.token_ids.equals(pre_encoded.texts.token_ids)
    assert set(texts.prompt) == {" the king", " a cat" * 3}


def test_chat_is_refused_where_it_would_be_ignored():
    model, tokenizer = create_model_and_tokenizer()
    with pytest.raises(GeometryError, match="no chat template"):
        create_experiment(chat=True).run(model, tokenizer)
    tokenizer.chat_template = TEMPLATE
    with pytest.raises(GeometryError, match="chat=True"):
        create_experiment([[5, 6]], chat=True).run(model, tokenizer)
    with pytest.raises(GeometryError, match="prepend_bos"):
        create_experiment(chat=True, prepend_bos=True).run(model, tokenizer)
