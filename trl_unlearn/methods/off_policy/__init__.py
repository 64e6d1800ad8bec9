"""`method: dqn`: an off-policy algorithm that learns online, with any transfer and mentor."""
