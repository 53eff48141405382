"""Sweeps, and the recipe of Table 1."""
