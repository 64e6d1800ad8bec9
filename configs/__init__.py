"""The schema of a config, its loader, and the bundled configs beside them."""
