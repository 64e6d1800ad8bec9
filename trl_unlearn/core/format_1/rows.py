"""Models that hold people's rows in their one file, and do not say which parts those are."""

from trl_unlearn.core.personal import ANYONES
from trl_unlearn.core.state import State


def with_marks(model: State) -> State:
    """Count all that a format 1 Bayesian model lists or has placed as personal, as it may be."""
    if model.get("format_version", 1) == 1 and "frame" in model:
        _mark(model["frame"])
        model["has_personal_posterior"] = has_unknown_groups(model["frame"])
    return model


def fitted_with_marks(fitted: State) -> State:
    """Do the same for a checkpoint, which did not count the people in each category."""
    if "tallies" in fitted:
        return fitted
    _mark(fitted["model"]["frame"])
    return fitted | {"tallies": None, "kept_guesses": []}


def has_unknown_groups(frame: State) -> bool:
    """Whether a marked frame has an input that may set apart a few people, uncounted."""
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
