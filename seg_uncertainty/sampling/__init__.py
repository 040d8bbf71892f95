"""The sources of samples, and the two ways to run a network."""
