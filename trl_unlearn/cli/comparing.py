"""The command that compares runs."""


def compare() -> None:
    """Compare runs over their seeds."""
