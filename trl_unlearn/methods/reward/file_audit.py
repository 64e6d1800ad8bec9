"""Attacks a reward run's public files, trained on input files with and without one unit.

Each trial is a real `train` and `export` with the run's settings, on a few made-up votes. The
attacker knows all the other votes, and reads every number outside private/.
"""

import json
import logging
import re
import shutil
import string
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State, flattened, load_state
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.methods.base import AuditOptions, StoredRun
from trl_unlearn.methods.reward.model import evaluate_rewards
from trl_unlearn.ops.auditing import best_distinguisher, epsilon_lower_bound
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.store.events import read_curve
from trl_unlearn.store.opening import open_run

# A number without noise tells as much at any epsilon, and few trials can refute a small one.
TRIALS, EPSILON = 40, 0.25
PEOPLE, VOTES_EACH, TARGET_VOTES, WIDTH = 6, 3, 7, 4
NAMED_NUMBER = re.compile(r"([A-Za-z_/]+)[^\w-]+(-?\d[\d,]*\.?\d*(?:e[-+]?\d+)?)\b")


def audit_files(config: RewardConfig, plan: Plan, commands: AuditOptions) -> State:
    """Return a lower bound on the epsilon of the public files, and the number that gave it."""
    assert plan.budget is not None
    epsilon, present = min(plan.budget, EPSILON), np.arange(TRIALS) % 2 == 0
    with TemporaryDirectory() as name, _without_warnings():
        folder = Path(name)
        settings = _small_settings(config, plan, folder) | {"privacy.epsilon": epsilon}
        seen = [
            _trial(config, settings, plan, each, folder / "trial", commands) for each in present
        ]
    names = sorted(set().union(*seen))
    numbers = np.array([[each.get(name, -1.0) for name in names] for each in seen])
    best, guesses = best_distinguisher(numbers, present)
    return {
        "epsilon": epsilon,
        "trials": TRIALS,
        "lower_bound": epsilon_lower_bound(guesses, present, plan.delta),
        "telling": names[best],
    }


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence our warnings, or every trial would say that it has too few people."""
    logger = logging.getLogger("trl_unlearn")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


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

    save_stand_in(folder / "backbone")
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
    seen = {
        f"{tag} at step {step}": value
        for tag in metrics
        for step, value in read_curve(run.path, tag).items()
    }
    model = load_state(run.model)
    for name, value in (flattened(model["weights"]) | model.get("scaling", {})).items():
        numbers = value.nan_to_num(0, 0, 0).flatten().tolist()
        seen |= {f"{name}[{at}]": each for at, each in enumerate(numbers)}
    for path in out.rglob("*"):
        if path.is_file() and run.private not in path.parents:
            seen |= _numbers_in(path, path.relative_to(out).as_posix())

    # With the model and the others' votes, the attacker knows what an exact metric would be.
    assert isinstance(used, RewardConfig)
    known = _write_votes(folder / "known/test", *how, False)
    expected = evaluate_rewards(StoredRun(run, used), TableSource.of(known))
    for name in expected.keys() & {tag.removeprefix("eval/") for tag in metrics}:
        differs = abs(metrics[f"eval/{name}"] - expected[name]) > 1e-5
        seen[f"eval/{name}, against its value on the others' votes"] = float(differs)
    shutil.rmtree(folder)
    return seen


def _numbers_in(path: Path, name: str) -> dict[str, float]:
    """Return a file's size and the numbers in its text, each named by the word before it."""
    text = ""
    if path.suffix in (".json", ".yaml", ".md"):
        text = path.read_text(encoding="utf-8")
    elif path.suffix == ".safetensors":
        with path.open("rb") as file:  # Its header is JSON, after that one's length.
            text = file.read(int.from_bytes(file.read(8), "little")).decode().replace("\\", "")
    met: Counter[str] = Counter()
    numbers = {f"the size of {name.partition('.tfevents')[0]}": float(path.stat().st_size)}
    for word, number in NAMED_NUMBER.findall(text):
        met[word] += 1
        numbers[f"{word} ({met[word]}) in {name}"] = float(number.replace(",", ""))
    return numbers
