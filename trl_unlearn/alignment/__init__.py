"""Fits the gap between a source's steps and the target's, and moves source steps by it."""
