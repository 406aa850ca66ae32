"""The process count that a distributed launcher sets in the environment."""

import os

# In accelerate's order: torchrun, MPICH and Intel MPI, Open MPI, MVAPICH.
_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


def get_world_size() -> int:
    """The number of processes that were launched together, or 1 without a launcher."""
    return int(next(filter(None, map(os.environ.get, _WORLD_SIZE_VARIABLES)), 1))
