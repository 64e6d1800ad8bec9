import re
import runpy

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from trl_unlearn import UserError
from trl_unlearn.configs.loading import METHODS, load_config, schema_keys, to_yaml

CLEAN = "lr: 1e-3\nsteps: 2_000\nenv:\n  id: Acrobot-v1  # é\n"


@pytest.fixture
def read(tmp_path):
    def write_and_load(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return write_and_load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "# A title\n---\n\n" + CLEAN.replace("\n", "\n\n"),
        "lr: '0.001'\nsteps: 2e3\nenv.id: Acrobot-v1",
        '{"lr": 1E-3, "steps": 2000, "env": {"id": "Acrobot-v1"}}',
    ],
)
def test_files_as_people_save_them(read, content):
    config = read(content)
    assert (config.lr, config.steps, config.env.id) == (0.001, 2000, "Acrobot-v1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "should hold `key: value` lines"),
        ("- lr", "should hold `key: value` lines"),
        ("lr: 1\nlr: 2", "line 2: found duplicate key"),
        ("env:\n\tid: x", "line 2"),
        ("lr: 0,001", "lr: should be a valid number"),
        ("LR: 0.1", "unknown key 'LR'; did you mean 'lr'"),
        ("lr: !!python/object/apply:os.getpid []", "line 1"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
        pytest.param("#" * 5_000_001, "at most 5,000,000 bytes", id="too large"),
        ("a: " + "[" * 5000 + "]" * 5000, "nesting depth"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "cannot read",
        ),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_names_its_cause(read, content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)


def test_an_interpolation_stays_text(read):
    assert read("env: {kwargs: {name: '${oc.env:HOME}'}}").env.kwargs == {"name": "${oc.env:HOME}"}


def test_overrides_in_every_form_and_the_last_wins():
    config = load_config(
        "rwt_dqn_grid", "lr=1", ["lr=2", "env.kwargs.size=3"], {"dqn": {"n_step": 4}}
    )
    assert (config.lr, config.dqn.n_step) == (2, 4)
    assert config.env.kwargs == load_config("rwt_dqn_grid").env.kwargs | {"size": 3}
    assert config.dqn.updates == load_config("rwt_dqn_grid").dqn.updates


def test_a_choice_may_be_in_any_case():
    config = load_config("rwt_dqn_grid", "transfer.mode=None", "device=CPU", "dqn.loss=MSE")
    assert (config.transfer.mode, config.device, config.dqn.loss) == ("none", "cpu", "mse")


def test_naming_a_source_turns_transfer_on():
    assert load_config("dqn").transfer.mode == "none"
    assert load_config("dqn", "transfer.source.id=CartPole-v1").transfer.mode == "align"


lookalikes = st.sampled_from(["1e-3", "007", "no", "null", "???", "${a}", "2020-01-01", "1_0"])
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | lookalikes


@given(kwargs=st.dictionaries(st.text() | lookalikes, scalars | st.text() | st.lists(scalars)))
def test_a_saved_config_reads_back_the_same(tmp_path_factory, kwargs):
    config, path = load_config({"env": {"kwargs": kwargs}}), tmp_path_factory.mktemp("c") / "c.yaml"
    path.write_text(to_yaml(config), encoding="utf-8")
    assert load_config(path) == config


def test_the_reference_is_what_the_code_gives():
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    for page, text in generator["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, f"{page} is stale: run `make docs`"


@pytest.mark.parametrize("method", METHODS)
def test_the_reference_leads_to_every_key_with_its_default(method):
    page = (ROOT / "docs" / "reference" / "configuration.md").read_text(encoding="utf-8")
    sections = dict(part.split("\n", 1) for part in page.split("## Keys of ")[1:])
    documented, titles = {}, [f"`method: {method}`"]
    while titles:
        section = sections[titles.pop()]
        documented = dict(re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", section, re.M)) | documented
        titles = re.findall(r"\[those of (.*?)\]", section)
    keys = schema_keys(METHODS[method])
    assert set(documented) == {key for key, is_section in keys.items() if not is_section}
    stated = [f"{key}={value}" for key, value in documented.items()]
    assert load_config({}, stated, {"method": method}) == load_config({"method": method})
