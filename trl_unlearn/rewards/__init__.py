"""Reward models, and the estimators that fit them privately."""
