"""Bayesian models that are linear in their weights, and the ways to erase rows from them."""
