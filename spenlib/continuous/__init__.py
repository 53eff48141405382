"""Energies over continuous outputs, and the ways to descend, sample and fit them."""
