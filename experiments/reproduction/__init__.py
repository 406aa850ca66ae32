"""An independent reproduction of arXiv:2311.03658. See docs/reproduction.md."""
