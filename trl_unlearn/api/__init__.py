"""From a config to objects, and the functions behind the commands."""
