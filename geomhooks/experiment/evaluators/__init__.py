"""Evaluators compute the next-token effects of edits. `routing` selects one for each edit."""
