import json
import sys
from string import ascii_letters

import pytest
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import PreTrainedTokenizerFast

from geomhooks.cli import main
from tests import tiny
from tests.core.test_expansion import with_pairs


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Returns a function that runs `geomhooks` and returns its exit code, stdout and stderr.

    The working directory contains a tiny model, pairs and contexts.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "<s>{{ messages[0].content }} so"
    for part in (tiny.model("llama"), tokenizer):
        part.save_pretrained("model")
    rows = "".join(
        f"[red]\x1b=;{lo.strip()};{hi.strip()}\n" for lo, hi in tiny.GENDER + tiny.PLURAL
    )
    (tmp_path / "pairs.csv").write_text(f"concept;lo;hi\n{rows}")
    (tmp_path / "bad.csv").write_text("lo,hi\nman,zebra\nhe,she\n")
    (tmp_path / "contexts.txt").write_text("\n".join(tiny.TEXTS))

    def run(arguments, *extra_arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["geomhooks", *arguments.split(), *extra_arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def planted_pairs(run_command, tmp_path):
    """Saves a model with planted pairs, and returns those with and without a leading space."""
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator(
        [f" {letter}o" for letter in ascii_letters], min_frequency=1, show_progress=False
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(backend.to_str()))
    vocabulary = [tokenizer.decode([i]) for i in range(len(tokenizer))]
    words = [i for i, word in enumerate(vocabulary) if word[0] == " " and word[1:].isalpha()][:40]
    bare = [vocabulary.index(character) for character in '",;|#=ab']
    unprintable = [vocabulary.index(character) for character in "\ufffd\n\t "]
    first = words + bare + unprintable
    order = first + [i for i in range(1000) if i not in first]
    model = tiny.model("llama", hidden_size=96, vocab_size=1000)
    model.lm_head.weight.data[order] = with_pairs(len(first) // 2, vocab=1000)
    for part in (model, tokenizer):
        part.save_pretrained("paired")
    words, bare = ([vocabulary[i] for i in ids] for ids in (words, bare))
    words, bare = (list(zip(tokens[::2], tokens[1::2], strict=True)) for tokens in (words, bare))
    (tmp_path / "few.json").write_text(json.dumps({'my, "few"': dict(words[:3])}))
    return words, bare
