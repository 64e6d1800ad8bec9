"""Soft actor-critic for many seeds at once. `trl_unlearn.nn.sac` defines the algorithm."""
