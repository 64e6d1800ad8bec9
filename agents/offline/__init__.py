"""Learning from a log alone: behaviour cloning, and implicit Q-learning on top of it."""
