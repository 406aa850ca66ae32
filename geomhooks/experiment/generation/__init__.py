"""Measures edits on the text that the model generates under them."""
