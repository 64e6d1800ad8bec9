"""All that a method in another package needs. docs/architecture.md shows how to write one."""
