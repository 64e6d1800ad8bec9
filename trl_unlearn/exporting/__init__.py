"""Trained models as programs that run without this package, and the cards that describe them."""
