"""`method: aligned`: an agent that people reach only through a fitted gap."""
