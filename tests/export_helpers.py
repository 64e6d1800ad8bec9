"""Compares an export with the run that it came from."""

import contextlib
import json
import re
import zipfile

import numpy as np
import torch

import trl_unlearn
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.state import flattened
from trl_unlearn.data.exchanges import as_exchanges
from trl_unlearn.exporting.programs import pickled_members
from trl_unlearn.store.opening import read_whole_model
from trl_unlearn.store.run_folder import RunFolder

ROWS = 40
TEXTS = ["a", "the cat sat on the mat", "no"]


def same_answers(run, exported, **user_objects):
    """For any kind of run and either format. `user_objects` is what `load` needs, as `network=`."""
    if not (run / "model.safetensors").exists():
        (run,) = run.glob("seed_*")
    state, model = read_whole_model(RunFolder(run)), trl_unlearn.load(run, **user_objects)
    assert (exported / "README.md").read_text().startswith("# ")
    assert not (exported / "private").exists()
    if "spaces" in state:
        _same_actions(state, model, program_in(exported))
    elif "tune" in state or (exported / "backbone").exists():
        np.testing.assert_allclose(_text_scores(exported, run), model.score(TEXTS), atol=1e-4)
    elif "frame" in state:
        _same_predictions(state, model, exported, user_objects)
    elif isinstance(model, torch.nn.Module):
        rows = torch.randn(ROWS, len(state["columns"]), generator=torch.Generator().manual_seed(0))
        np.testing.assert_allclose(program_in(exported)(rows.numpy())[0], model(rows), atol=1e-5)
    else:
        rows = np.random.default_rng(0).standard_normal((ROWS, state["features"]), np.float32)
        np.testing.assert_allclose(program_in(exported)(rows)[0], model.score(rows), atol=1e-5)


def run_card(exported, **given):
    """Run the card's code in the export's folder, and return what it has defined."""
    with contextlib.chdir(exported):
        for code in re.findall(r"```python\n(.*?)```", (exported / "README.md").read_text(), re.S):
            exec(code, given)  # noqa: S102
    return given


def program_in(exported):
    """A function from nested arrays to a flat list of them."""
    (path,) = (*exported.glob("*.pt2"), *exported.glob("*.onnx"))
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [each.name for each in session.get_inputs()]
        return lambda *given: session.run(None, dict(zip(names, flat(given), strict=True)))
    assert not pickled_members(path)
    module = torch.export.load(path).module()
    return lambda *given: flat(module(*mapped(torch.tensor, given)))


def all_bytes(exported):
    """Of every file, and of every member of an archive."""
    held = [path.read_bytes() for path in exported.rglob("*") if path.is_file()]
    for path in exported.glob("*.pt2"):
        with zipfile.ZipFile(path) as archive:
            held += map(archive.read, archive.namelist())
    return b"".join(held)


def mapped(function, nest):
    if isinstance(nest, dict):
        return {key: mapped(function, part) for key, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple(mapped(function, part) for part in nest)
    return function(nest)


def flat(nest):
    found = []
    mapped(lambda leaf: found.append(np.asarray(leaf)), nest)
    return found


def _observations(state):
    """Random ones, and some that the model holds: a gate or a table knows few others."""
    space, rng = state["spaces"]["observations"], np.random.default_rng(0)
    known = [each for name, each in flattened(state).items() if name.endswith(".states")]
    known += [state["gate"]["observations"]] if "gate" in state else []
    known = [each.numpy()[rng.permutation(len(each))[:ROWS]] for each in known]
    parts, at = [], 0
    for leaf in (codec := ObservationCodec(space)).leaves:
        floats = codec.dtype if leaf.needs_float64 or not leaf.path else np.float32
        size, dtype = (ROWS, leaf.size), np.uint8 if leaf.is_bytes else floats
        if leaf.counts is not None:
            drawn = rng.integers(leaf.counts, size=size)
        elif leaf.is_bytes:
            drawn = rng.integers(leaf.scale + 1, size=size)
        else:
            drawn = rng.uniform(-0.5, 1, size) * rng.choice([0.1, 1], (ROWS, 1))
        held = [each[:, at : at + leaf.size] for each in known]
        if leaf.counts is None and not leaf.is_bytes:
            held += [each + rng.normal(0, 0.02, each.shape) for each in held]
        else:
            held += held
        rows, at = np.vstack([drawn, *held]), at + leaf.size
        if leaf.counts is not None:
            rows, dtype = rows + leaf.start, np.int64
        parts.append(rows.astype(dtype).reshape(-1, *leaf.shape))

    def nested(space):
        if "parts" not in space:
            return parts.pop(0)
        own = {key: nested(part) for key, part in space["parts"]}
        return own if space["type"] == "Dict" else tuple(own.values())

    return nested(space)


def _same_actions(state, agent, program):
    batch = _observations(state)
    count = len(flat(batch)[0])
    steps = np.arange(count) % (len(state["q"]) + 2 if "q" in state else 1)
    given = (batch, steps) if "q" in state else (batch,)
    outputs, near_ties = program(*given), 0
    assert [each.shape for each in program(*mapped(lambda each: each[:1], given))] == [
        each[:1].shape for each in outputs
    ]
    asks = outputs.pop() if "gate" in state else np.zeros(count, bool)
    for at, step in enumerate(steps.tolist()):
        seen = mapped(lambda each, at=at: each[at], batch)
        answer = agent.act_or_ask(seen, step)
        wanted = flat(agent.act(seen, step, guess=True) if isinstance(answer, str) else answer)
        paired = zip(outputs, wanted, strict=True)
        is_same = all(np.allclose(a[at], b, rtol=1e-5, atol=1e-6) for a, b in paired)
        if not is_same or asks[at] != isinstance(answer, str):
            second, first = np.sort(agent.q_values(seen, step))[-2:]
            assert first - second <= 1e-6 * max(1, abs(first)), f"they differ at {seen}"
            near_ties += 1
    assert near_ties <= count // 20


def _text_scores(exported, run):
    if (exported / "config.yaml").exists():
        return trl_unlearn.load(exported).score(TEXTS)
    if (exported / "generation_config.json").exists():
        return _implicit_rewards(exported, run)
    reward = run_card(exported)["reward"]
    return [reward("", text) for text in TEXTS]


def _implicit_rewards(exported, run):
    from trl_unlearn.rewards.text_models import TextModel

    kind = TextModel.stored_in(read_whole_model(RunFolder(run)))
    scorer = kind.scorer(backbone := kind.load_backbone(run / "backbone"), 0)
    scorer.policy = run_card(exported)["model"]
    return kind.rewards(scorer, backbone, kind.tokens(backbone, as_exchanges(TEXTS, None)))


def _same_predictions(state, model, exported, user_objects):
    rng, numbers, cells = np.random.default_rng(0), [], []
    for code in state["frame"]["encoder"]["columns"].values():
        if code["kind"] == "number":
            own = code["centre"] + rng.standard_normal(ROWS) / (code["factor"] or 1)
            own[0] = np.nan if code["marks_missing"] else own[0]
            numbers.append(own)
            cells.append(own.tolist())
        else:
            listed = code.get("values", ["some words", "and more"])
            places = rng.choice([at for at, each in enumerate(listed) if each is not None], ROWS)
            numbers.append(np.where(np.array(listed, object)[places] == "", np.nan, places))
            cells.append([listed[at] for at in places])
    numbers, rows = np.column_stack(numbers), list(zip(*cells, strict=True))
    if (exported / "config.yaml").exists():
        found = trl_unlearn.load(exported, **user_objects).predict(rows, return_std=True)
    else:
        found = program_in(exported)(numbers)
    np.testing.assert_allclose(found, model.predict(rows, return_std=True), rtol=1e-5, atol=1e-6)
    if (exported / "columns.json").exists():
        listed = json.loads((exported / "columns.json").read_text())
        assert [each["name"] for each in listed["columns"]] == model.columns
