"""Replay buffers, and the readers of users' data files."""
