"""Discrete structures, and direct loss minimization through their argmax."""
