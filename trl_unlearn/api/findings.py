"""What each audit found, in a receipt's words. The first item is None where it shows nothing."""

from collections.abc import Mapping
from typing import Any

Finding = tuple[bool | None, str]

# A mean KL divergence below this is rounding error.
ROUNDING = 1e-9


def of_shards(result: Mapping[str, Any]) -> Finding:
    done = "The model was trained again from nothing, without these people"
    if result["equals_retraining"]:
        return True, f"Passed. {done}, and the two are equal bit for bit."
    if result["refuted"]:
        return False, f"FAILED. {done}, and the two differ."
    return None, f"Inconclusive. {done}. The two differ, as rounding alone could make them."


def of_bayes(result: Mapping[str, Any]) -> Finding:
    if result["rehearsal"]:
        return None, "Inconclusive. Without the training file as it was, it was only a rehearsal."
    kls = [each["kl"]["unlearned"] for each in result["runs"]]
    done = "The model's predictions were compared with those of one trained without these people"
    # The divergence on the erased rows would tell of them.
    gap = f"a KL divergence of {max(0, *(kl['remaining'] for kl in kls)):.1g}, where 0 is identical"
    if result["refuted"]:
        return False, f"FAILED. {done}, and are further from them than the receipt allows: {gap}."
    if all(value <= ROUNDING for kl in kls for value in kl.values()):
        return True, f"Passed. {done}. They are the same but for rounding error ({gap})."
    return True, f"Passed. {done}. They differ ({gap}), but no more than before the deletion."


def of_privacy(result: Mapping[str, Any]) -> Finding:
    if result["epsilon"] is None:
        return None, "Inconclusive. The model is not private, so it has no privacy claim to test."
    claim = f"the stated privacy loss (epsilon {result['epsilon']:.4g})"
    if result["refuted"]:
        return False, f"FAILED. An attack learned more than {claim} allows."
    if result["lower_bound_without_noise"] <= result["epsilon"]:
        return None, f"Inconclusive. There were too few trials to test {claim}."
    return True, f"Passed. An attack learned no more than {claim} allows."
