"""Measuring a policy without disturbing its training."""
