"""Tabular and kernel agents, which plan by ridge regression."""
