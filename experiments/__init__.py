"""Scripts on the public API. Run them from the repository root, with `python -m`."""
