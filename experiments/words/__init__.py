"""Compares two estimators of a word list's direction."""
