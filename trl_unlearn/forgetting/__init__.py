"""Learners that can forget a person exactly: shards of a deep agent, and noisy counts."""
