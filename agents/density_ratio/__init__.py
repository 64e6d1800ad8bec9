"""Estimators of how much likelier a transition is in the target task than in a source."""
