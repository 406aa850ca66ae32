"""Steering of generated text, judged by the sentiment protocol of DExperts."""
