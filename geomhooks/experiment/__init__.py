"""Controlled experiments. `runner.py` lists the steps in order."""
