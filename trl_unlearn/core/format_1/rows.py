"""Marks the personal parts of format 1 Bayesian models, which did not record them."""

from trl_unlearn.core.personal import ANYONES
from trl_unlearn.core.state import State


def with_marks(model: State) -> State:
    """Mark a format 1 model's categories and tuned inducing points as personal, to be safe."""
    if model.get("format_version", 1) == 1 and "frame" in model:
        _mark(model["frame"])
        model["has_personal_posterior"] = has_unknown_groups(model["frame"])
    return model


def fitted_with_marks(fitted: State) -> State:
    """Mark a format 1 checkpoint likewise. It did not count the people in each category."""
    if "tallies" in fitted:
        return fitted
    _mark(fitted["model"]["frame"])
    return fitted | {"tallies": None, "kept_guesses": []}


def has_unknown_groups(frame: State) -> bool:
    """Return whether a marked frame has an input that might single out a few people."""
    encoder = frame["encoder"]
    codes = encoder["columns"].values()
    return bool(
        frame.get("has_personal_points")
        or encoder["target"].get("is_personal")
        or any(code["kind"] != "number" or code["marks_missing"] for code in codes)
    )


def _mark(frame: State) -> None:
    for code in (*frame["encoder"]["columns"].values(), frame["encoder"]["target"]):
        if not ANYONES.issuperset(code.get("values", ())):
            code["is_personal"] = True
    if "the inducing points" in frame["tuned"]:
        frame["has_personal_points"] = True
