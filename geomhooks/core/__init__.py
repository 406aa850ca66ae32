"""The mathematics of the geometry, on tensors only."""
