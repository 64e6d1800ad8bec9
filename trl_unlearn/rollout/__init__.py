"""Steps environments with a policy, to collect experience or to evaluate."""
