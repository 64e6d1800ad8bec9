"""Attacks a reward run's public files, trained on input files with and without one unit.

Each trial is a real `train` and `export` with the run's settings, on a few made-up votes. The
attacker knows all the other votes, and reads every number outside private/.
"""

import json
import string
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from trl_unlearn.configs.reward import DpoConfig, RewardConfig
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State, flattened, load_state
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.methods.base import AuditOptions, StoredRun
from trl_unlearn.methods.privacy_audit import attack_files, public_numbers
from trl_unlearn.methods.reward.model import evaluate_rewards
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.store.opening import open_run

PEOPLE, VOTES_EACH, TARGET_VOTES, WIDTH = 6, 3, 7, 4


def audit_files(config: RewardConfig, plan: Plan, commands: AuditOptions) -> State:
    """Return a lower bound on the epsilon of the public files, and the number that gave it."""
    with TemporaryDirectory() as name:
        small = _small_settings(config, plan, Path(name))

        def trial(epsilon: float, is_present: bool, folder: Path) -> dict[str, float]:
            settings = small | {"privacy.epsilon": epsilon}
            return _trial(config, settings, plan, is_present, folder, commands)

        return attack_files(plan, trial)


def _small_settings(config: RewardConfig, plan: Plan, folder: Path) -> State:
    settings: State = {
        "device": "cpu",
        "threads": 1,
        "seeds": None,
        "exclude_users": [],
        "steps": 2,
        "batch_size": config.batch_size and 4,
        "network.hidden": [2] * len(config.network.hidden),
        "privacy.unit": plan.unit,
        "data.user_column": "user_id",
        "eval.every": 1 if plan.held_out else 0,
    }
    if config.reward.backbone is None:
        return settings
    from trl_unlearn.rewards.backbone import save_stand_in

    save_stand_in(folder / "backbone", is_causal=isinstance(config, DpoConfig))
    return settings | {"reward.backbone": str(folder / "backbone"), "reward.max_length": 8}


def _write_votes(path: Path, has_texts: bool, unit: str, is_present: bool) -> Path:
    """Write the same others' votes each time. The target's are there or not, or are swapped."""
    rng = generator(0, "file audit", path.name)
    users = [f"p{row % PEOPLE}" for row in range(PEOPLE * VOTES_EACH)]
    users += ["target"] * (TARGET_VOTES if unit == "user" else 1)
    pairs = rng.normal(size=(len(users), 2, WIDTH))
    if has_texts:
        lengths = rng.integers(3, 10, 2 * len(users))
        words = ["".join(rng.choice(list(string.ascii_lowercase), each)) for each in lengths]
        pairs = np.reshape(words, (-1, 2))
    if unit == "user":
        pairs[-1, 1] = pairs[-1, 0]  # So that what is left out is counted too.
    if not is_present and unit == "label":
        pairs[-1] = pairs[-1, ::-1].copy()
    elif not is_present:
        users, pairs = users[: PEOPLE * VOTES_EACH], pairs[: PEOPLE * VOTES_EACH]

    if not has_texts:
        np.savez(path, chosen=pairs[:, 0], rejected=pairs[:, 1], user_id=users)
        return path.with_suffix(".npz")
    rows = (
        {"chosen": chosen, "rejected": rejected, "user_id": user}
        for (chosen, rejected), user in zip(pairs.tolist(), users, strict=True)
    )
    path.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path.with_suffix(".jsonl")


def _trial(
    config: RewardConfig,
    settings: State,
    plan: Plan,
    is_present: bool,
    folder: Path,
    commands: AuditOptions,
) -> dict[str, float]:
    """Train and export once, and return all that the attacker can read or work out."""
    (folder / "known").mkdir(parents=True)
    how = config.reward.backbone is not None, plan.unit
    train = _write_votes(folder / "train", *how, is_present)
    test = _write_votes(folder / "test", *how, is_present and plan.held_out != "public")
    files, out = {"data.path": train, "data.test_path": test}, folder / "out"
    run, used = open_run(commands.train(config.model_dump(), settings, files, out=out / "run"))
    commands.export(run.path, out=out / "export")
    metrics = run.read_summary()["metrics"]
    seen = public_numbers(run, out)
    model = load_state(run.model)
    for name, value in (flattened(model["weights"]) | model.get("scaling", {})).items():
        numbers = value.nan_to_num(0, 0, 0).flatten().tolist()
        seen |= {f"{name}[{at}]": each for at, each in enumerate(numbers)}

    # With the model and the others' votes, the attacker knows what an exact metric would be.
    assert isinstance(used, RewardConfig)
    known = _write_votes(folder / "known/test", *how, False)
    expected = evaluate_rewards(StoredRun(run, used), TableSource.of(known))
    for name in expected.keys() & {tag.removeprefix("eval/") for tag in metrics}:
        differs = abs(metrics[f"eval/{name}"] - expected[name]) > 1e-5
        seen[f"eval/{name}, against its value on the others' votes"] = float(differs)
    return seen
