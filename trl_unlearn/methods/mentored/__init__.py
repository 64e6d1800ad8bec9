"""`method: mentored` and `hedge`: agents that learn from a mentor's answers alone."""
