"""Fine-tuning a network on what a second opinion suggests, and saying whether that worked (`adapt`)."""
