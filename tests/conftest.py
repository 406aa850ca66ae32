"""Nothing heavy is imported at the top: pytest-xdist loads this file before it starts a worker."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

# Workers already share the cores out. torch and NumPy read this when they are imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from going over the libraries' objects again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports frozen objects as leaks at exit.


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on each test's name, and a compressed file's bytes hold the time."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(params=["hf", "bridge"])
def backend(request):
    return request.param


@pytest.fixture(params=["gpt2", "llama", "gpt_neox"])
def rig(request, backend):
    from tests import tiny

    return tiny.Rig(request.param, backend)


@pytest.fixture
def llama(backend):
    from tests import tiny

    return tiny.Rig("llama", backend)


@pytest.fixture
def geometry():
    from geomhooks import RepresentationGeometry
    from tests import tiny

    return RepresentationGeometry.fit(tiny.unembedding())


@pytest.fixture
def reference():
    return Path(os.environ["GEOMHOOKS_REFERENCE"])
