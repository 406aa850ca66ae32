"""Resampling, intervals, null distributions and root finding."""

# The smallest sample sizes that get an interval. Pairs that share a token count as one.
MIN_HELD_OUT_COUNT = 2
MIN_CROSS_VALIDATED_COUNT = 6
MIN_CONTEXT_COUNT = 16  # For the gap changes of a context-dependent edit.
MIN_KL_CONTEXT_COUNT = 8
