"""The second opinion: a frozen encoder, a probe on its features, and a bank of reference patches."""
