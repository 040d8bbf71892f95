"""What to look at first: the regions of each input, the one order of inputs, and their tables."""
