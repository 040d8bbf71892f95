"""The graph plan: capture a network, and repeat only the work that differs between samples."""
