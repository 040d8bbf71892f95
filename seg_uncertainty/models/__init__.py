"""Networks, and the ways to make them random."""
