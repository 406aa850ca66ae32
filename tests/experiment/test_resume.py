"""Interrupted runs: which checkpoints are reused, recomputed and kept."""

import itertools

import pytest

from geomhooks import Clamp, Experiment, GeometryError, Guide, Results, Steer, Swap
from tests.experiment.plain_loop import add_to_output
from tests.experiment.test_edits import HELD_OUT, NOISE, TRAIN, create_planted_model
from tests.experiment.test_experiment import CONTEXTS, same


@pytest.fixture(autouse=True)
def small_chunks(set_chunk_size):
    set_chunk_size(8)


@pytest.fixture
def model():
    return create_planted_model()


def create_experiment(contexts=CONTEXTS, **options):
    options = {"held_out": HELD_OUT, "shifts": [3], "methods": ["metric"]} | options
    return Experiment(TRAIN, contexts, **options)


def interrupt_run(experiment, model, out=None, after=16):
    """Ctrl-C, while the chunk that follows `after` contexts is being run."""

    def progress(done):
        if done > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        experiment.run(model, out=out, progress=progress)


@pytest.mark.parametrize("one_shot", [iter, lambda rows: (row for row in rows)])
@pytest.mark.parametrize("same_experiment", [True, False])
@pytest.mark.parametrize("saving", [True, False])
def test_partly_read_iterator_is_rejected(model, tmp_path, one_shot, same_experiment, saving):
    contexts, out = one_shot(CONTEXTS * 2), tmp_path if saving else None
    experiment = create_experiment(contexts)
    interrupt_run(experiment, model, out)
    with pytest.raises(GeometryError, match="read only once"):
        (experiment if same_experiment else create_experiment(contexts)).run(model, out=out)
    assert not (tmp_path / "manifest.json").exists()


def test_wrapped_partly_read_iterator_is_rejected(model, tmp_path):
    source = iter(CONTEXTS * 2)
    interrupt_run(create_experiment(row for row in source), model, tmp_path)
    with pytest.raises(GeometryError, match="first context differs"):
        create_experiment(row for row in source).run(model, out=tmp_path)
    whole = create_experiment(iter(CONTEXTS * 2)).run(model, out=tmp_path).manifest["contexts"]
    assert (whole["used"], whole["resumed"]) == (40, 16)


@pytest.mark.parametrize("limit", [3, 8, 12, 16, 20])
def test_short_run_keeps_checkpoints_of_longer_run(model, tmp_path, limit):
    long = CONTEXTS + [[5, *row] for row in CONTEXTS]
    interrupt_run(create_experiment(long), model, tmp_path)
    create_experiment(itertools.islice(long, limit)).run(model, out=tmp_path)
    resumed = create_experiment(long).run(model, out=tmp_path, overwrite=True)
    assert resumed.manifest["contexts"]["resumed"] == 16
    assert not (tmp_path / ".chunks").exists()


def layer_edit(model, token=None):
    """With a `token`, it is stronger after that token alone, which no probe would find."""

    def edit(concept, shift):
        def add(_module, args, output):
            return output + shift * NOISE * (1 + (args[0] == (token or -1)))[..., None]

        return model.model.embed_tokens.register_forward_hook(add)

    return edit


def test_built_in_hooks_resume(model, tmp_path):
    edits = {"mine": lambda c, s: [Clamp(c, s, 0.5, where="last"), Guide(c.intervention(s))]}
    experiment = create_experiment(methods=["metric", "clamp"], edits=edits)
    interrupt_run(experiment, model, tmp_path)
    assert experiment.run(model, out=tmp_path).manifest["contexts"]["resumed"] == 16
    assert Results.load(tmp_path).matched.equals(experiment.run(model).matched)
    assert not (tmp_path / ".chunks").exists()


class CustomSteer(Steer):
    pass


@pytest.mark.parametrize("kind", ["context manager", "where function", "subclass"])
def test_edits_that_run_user_code_are_recomputed(model, tmp_path, kind):
    edit = {
        "context manager": layer_edit(model),
        "where function": lambda c, s: Steer(c.intervention(s), where=lambda h: h[..., 0] > 0),
        "subclass": lambda c, s: CustomSteer(c.intervention(s)),
    }[kind]
    experiment = create_experiment(edits={"mine": edit})
    interrupt_run(experiment, model, tmp_path)
    assert experiment.run(model, out=tmp_path).manifest["contexts"]["resumed"] == 0
    assert Results.load(tmp_path).matched.equals(experiment.run(model).matched)
    assert not (tmp_path / ".chunks").exists()


def test_interrupted_shift_search_resumes(model, tmp_path):
    shifts, stop_at = [], None

    def create_guide(concept, shift):
        shifts.append(shift)
        if len(shifts) == stop_at:
            raise KeyboardInterrupt
        return Guide(concept.intervention(shift))

    def list_parts():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob(".chunks/*/*.safetensors")}

    experiment = create_experiment(edits={"mine": create_guide})
    expected = experiment.run(model)
    call_count = len(shifts)
    stop_at = 2 * call_count
    with pytest.raises(KeyboardInterrupt):
        experiment.run(model, out=tmp_path)
    stored, stop_at = list_parts(), 3 * call_count
    # The first pass stores two parts for each chunk and one more for each further concept.
    assert len(stored) > 3 * (1 + len(TRAIN))
    with pytest.raises(KeyboardInterrupt):
        experiment.run(model, out=tmp_path)
    assert list_parts() == stored
    same(experiment.run(model, out=tmp_path), expected, rtol=1e-12)


def from_file(path, model):
    return lambda c, s: add_to_output(model.model.layers[0], s * float(path.read_text()) * NOISE)


@pytest.mark.parametrize(
    "change", ["strength", "target", "vector", "shift", "rare token", "rule", "file"]
)
def test_changed_edit_invalidates_checkpoints(model, tmp_path, change):
    (file := tmp_path / "scale.txt").write_text("1")

    def ruled(width):
        return lambda c, s: Steer(
            c.intervention(s), where=lambda h: (h[..., 0] > 0) | (h.shape[1] == width)
        )

    before, after = {
        "strength": (lambda c, s: Clamp(c, s), lambda c, s: Clamp(c, s, 0.5)),
        "target": (lambda c, s: Clamp(c, s), lambda c, s: Clamp(c, s + 1)),
        "vector": (
            lambda c, s: Guide(c.intervention(s)),
            lambda c, s: Guide(c.intervention(2 * s)),
        ),
        "shift": (lambda c, s: Swap(c, s), lambda c, s: Swap(c, 2 * s)),
        "rare token": (layer_edit(model, CONTEXTS[1][-1]), layer_edit(model, CONTEXTS[2][-1])),
        "rule": (ruled(6), ruled(7)),
        "file": (from_file(file, model), from_file(file, model)),
    }[change]
    interrupt_run(create_experiment(edits={"mine": before}), model, tmp_path / "out")
    file.write_text("2")
    resumed = create_experiment(edits={"mine": after}).run(model, out=tmp_path / "out")
    assert resumed.manifest["contexts"]["resumed"] == 0
    same(resumed, create_experiment(edits={"mine": after}).run(model), rtol=1e-12)
