"""Off-policy evaluation: what a policy would earn, estimated from episodes that others played."""
