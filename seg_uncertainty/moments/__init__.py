"""The reduction from samples to means and variances."""
