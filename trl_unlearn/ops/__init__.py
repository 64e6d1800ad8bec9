"""The maths, as pure functions."""
