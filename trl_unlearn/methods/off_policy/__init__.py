"""`method: dqn`: off-policy algorithms, and training one online with any transfer and mentor."""
