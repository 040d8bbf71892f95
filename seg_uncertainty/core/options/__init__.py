"""Settings of the commands. Flags and YAML keys are derived from them, so they never import torch."""
