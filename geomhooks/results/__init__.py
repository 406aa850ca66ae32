"""Results in memory and on disk. Nothing here imports torch."""
