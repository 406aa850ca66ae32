"""Deterministic interleaving: one thread waits at a chosen point while another does its work."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


def run_in_thread(job):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(job).result(timeout=60)


@contextmanager
def interrupt_forward(module, job):
    """The next pass through `module` waits while another thread runs `job`. Yields [its result].

    It wraps `forward`, because the probe sets hooks aside.
    """
    forward, results = module.forward, []

    def wait_for_job(*args, **kwargs):
        del vars(module)["forward"]
        results.append(run_in_thread(job))
        return forward(*args, **kwargs)

    vars(module)["forward"] = wait_for_job
    yield results
    assert results, "no pass went through the module"
