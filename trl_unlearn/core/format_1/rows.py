"""Models that hold people's rows in their one file, and do not say which categories are rare."""

from typing import Any


def with_marks(model: dict[str, Any]) -> dict[str, Any]:
    """Count every text that a format 1 Bayesian model lists as personal, since it may be."""
    if model.get("format_version", 1) == 1 and "frame" in model:
        encoder = model["frame"]["encoder"]
        for code in (*encoder["columns"].values(), encoder["target"]):
            if set(code.get("values", ())) - {None, "", "0", "1"}:
                code["is_personal"] = True
    return model
