"""What `expand` and `Swap` achieve on the reproduction's models. See its README.md."""
