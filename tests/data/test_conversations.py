"""Conversations as contexts: their file layouts and their token IDs."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from tokenizers import processors
from transformers import AutoModelForSequenceClassification

from geomhooks import (
    Experiment,
    GeometryError,
    MultiObjectiveGeometry,
    RepresentationGeometry,
    activations,
    read_contexts,
    score_correlation,
)
from geomhooks.data.contexts import LimitedContexts
from tests import tiny

SAMPLES = Path(__file__).with_name("contexts")
TEMPLATE = (
    "<s>{% for m in messages %}{{ {'user': 'he', 'assistant': 'she'}[m.role] }} {{ m.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}she{% endif %}"
)


def create_conversation(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


@pytest.fixture
def tokenizer():
    """Like Llama 3's, both its post-processor and its chat template add BOS."""
    tokenizer = tiny.tokenizer()
    adds_bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def create_experiment(contexts, **options):
    return Experiment({"gender": tiny.GENDER}, contexts, methods=["metric"], shifts=[1], **options)


def hash_contexts(tokenizer, contexts, **options):
    """Returns the manifest's hash of the token IDs that an experiment runs on."""
    results = create_experiment(contexts, **options).run(tiny.model("llama"), tokenizer)
    return results.manifest["contexts"]["hash"]


def test_all_layouts_give_same_conversation(tmp_path):
    expected = create_conversation("Name a fruit.", "A pear.")
    in_parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in expected]
    (tmp_path / "alone.json").write_text(json.dumps(expected, indent=1))
    (tmp_path / "bare.jsonl").write_text(json.dumps(in_parts))
    pd.DataFrame({"id": [1], "messages": [expected]}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"id": [1], "messages": [expected]}).to_json(tmp_path / "a.json")
    data = datasets.Dataset.from_dict({"id": [1], "conversation": [expected]})
    for source in (SAMPLES / "messages.jsonl", SAMPLES / "turns.json", data, *tmp_path.iterdir()):
        assert list(read_contexts(source)) == [expected], source


@pytest.mark.parametrize("as_chat", [False, True])
def test_conversation_has_one_bos_and_ends_in_assistant_turn(tokenizer, as_chat):
    sharegpt = [{"from": "human", "value": "a cat"}, {"from": "gpt", "value": "a dog"}]
    expected = [
        encode(tokenizer, "<s>he a cat</s>she"),
        encode(tokenizer, "<s>he a cat</s>she a dog"),
    ]
    assert hash_contexts(
        tokenizer, [create_conversation("a cat"), sharegpt], chat=as_chat
    ) == hash_contexts(tokenizer, expected)


def test_truncation_keeps_bos_and_end(tokenizer):
    full_ids = encode(tokenizer, "<s>he a cat</s>she a dog</s>he a king</s>she")
    actual = hash_contexts(
        tokenizer, [create_conversation("a cat", "a dog", "a king")], max_tokens=5
    )
    assert actual == hash_contexts(tokenizer, [[1, *full_ids[-4:]]])


def test_bridge_accepts_pandas_column_of_conversations(tokenizer, tmp_path):
    pd.DataFrame({"messages": [create_conversation("a cat")]}).to_parquet(tmp_path / "a.parquet")
    column = pd.read_parquet(tmp_path / "a.parquet").messages
    bridge = tiny.bridge(tiny.model("llama"))
    geometry = RepresentationGeometry.from_bridge(bridge)
    expected = activations(bridge, geometry, [encode(tokenizer, "<s>he a cat</s>she")])
    assert torch.equal(activations(bridge, geometry, column, tokenizer).raw, expected.raw)


def test_reward_model_scores_complete_conversation(tokenizer):
    config = tiny.model("llama").config
    config.num_labels = 2
    model = AutoModelForSequenceClassification.from_config(config).eval()
    replies = ["a dog", "a king", "the queen", "cats"]
    finished = (encode(tokenizer, f"<s>he a cat</s>she {reply}</s>") for reply in replies)
    scores = torch.cat([model(torch.tensor([row])).logits for row in finished])
    head = MultiObjectiveGeometry.from_hf(model)
    table = score_correlation(
        model, head, [create_conversation("a cat", reply) for reply in replies], tokenizer
    )
    assert table.correlation.item() == pytest.approx(scores.T.corrcoef()[0, 1].item(), abs=1e-4)


def test_single_end_of_turn_token_is_not_padding(tokenizer):
    tokenizer.pad_token = "</s>"
    turn = encode(tokenizer, "<s>he a cat</s>")
    methods = ["metric", "clamp", "guide"]
    experiment = Experiment({"gender": tiny.GENDER}, [turn], methods=methods, shifts=[1])
    assert experiment.run(tiny.model("llama"), tokenizer).manifest["contexts"]["used"] == 1
    with pytest.raises(GeometryError, match="is padded"):
        hash_contexts(tokenizer, [[*turn, turn[-1]]])
    tokenizer.chat_template = None
    with pytest.raises(GeometryError, match="is padded"):
        hash_contexts(tokenizer, [turn])


def test_invalid_conversations_are_rejected(tokenizer):
    with pytest.raises(GeometryError, match="has the message .*'narrator'"):
        hash_contexts(tokenizer, [[{"role": "narrator", "content": "a"}]])
    with pytest.raises(GeometryError, match="has the message"):
        hash_contexts(tokenizer, [[{"role": "user", "content": [{"type": "image"}]}]])
    for context in ("so \ud83d", create_conversation("so \ud83d")):
        with pytest.raises(GeometryError, match="ud83d"):
            hash_contexts(tokenizer, [context])
    with pytest.raises(GeometryError, match="Leave out prepend_bos"):
        hash_contexts(tokenizer, [create_conversation("a")], prepend_bos=True)
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(GeometryError, match="template .*Roles must alternate"):
        hash_contexts(tokenizer, [create_conversation("a")])
    tokenizer.chat_template = None
    with pytest.raises(GeometryError, match="need a chat template"):
        hash_contexts(tokenizer, [create_conversation("a")])


def test_generation_after_assistant_reply_warns(tokenizer):
    with pytest.warns(UserWarning, match="--drop-replies"):
        experiment = create_experiment([create_conversation("a cat", "a dog")])
        experiment.generate(tiny.model("llama"), tokenizer, new_tokens=4)


def test_limit_skips_blank_contexts_and_is_reiterable():
    selected = LimitedContexts(["a", " ", create_conversation("b", "c"), "d"], 2, drop_replies=True)
    assert list(selected) == list(selected) == ["a", " ", create_conversation("b")]
