"""Groups of options. Flags, config keys and keywords all come from them, so they never import torch."""
