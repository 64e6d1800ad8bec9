"""Differential privacy: clipped gradients, noise and accounting."""
