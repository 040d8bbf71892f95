"""Spot checks: `ask` draws points for a person to name, and `assess` turns the answers into figures."""
