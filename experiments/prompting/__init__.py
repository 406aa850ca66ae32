"""Calibrated steering against prompting and other edits, on concepts of seven kinds."""
