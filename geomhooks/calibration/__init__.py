"""From a few words to a ready edit: its rule, the search for its sites and strengths."""
