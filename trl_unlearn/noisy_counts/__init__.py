"""UCB-VI on noisy sums of episode counts, from which an episode can be deleted."""
