"""The `configs` command: lists the bundled configs."""

from trl_unlearn.configs.loading import bundled


def configs() -> dict[str, str]:
    """Return the name of each bundled config, and what it trains."""
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in bundled().items()
    }
