"""Tunes the parameters of `Guide`, and checks what it leaves alone."""
