"""The parts of a training run: its data, its network, its steps and its folder."""
