"""`method: noisy`: UCB-VI on noisy counts, which forgets exactly in distribution."""
