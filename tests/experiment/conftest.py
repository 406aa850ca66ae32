import pytest


@pytest.fixture
def set_chunk_size(monkeypatch):
    """Sets the contexts per chunk, so that a few contexts span several chunks."""
    return lambda size: monkeypatch.setattr("geomhooks.experiment.contexts.CHUNK_SIZE", size)
