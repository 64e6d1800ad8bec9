"""Erasing people from Bayesian runs, judged against retraining."""

import json
from dataclasses import replace

import numpy as np
import pytest
from bayes_helpers import FIXED_GP, MARKED, gap, people, table_config, traces
from forgetting_helpers import write_csv
from helpers import TINY, contents, curves, events, model_bytes

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.bayes import thresholds, unlearning
from trl_unlearn.data.encoding import Encoder
from trl_unlearn.methods.bayes import audit
from trl_unlearn.rewards.embedding import Embedder
from trl_unlearn.store import transaction

pytestmark = pytest.mark.usefixtures("brief_tuning")

NO_ROWS = {"unlearning.keep_rows": False}
SOME = [MARKED, "p0", "p1", "p2", "p3", "p5"]
SMALL_GP = {"model.kind": "gp", "kernel.inducing": 6}
WIDE = ("a", "income", "town")


def ratio(run):
    (result,) = trl_unlearn.audit(run)["runs"]
    return result["kl"]["unlearned"]["erased"] / result["kl"]["nothing"]["erased"]


@pytest.mark.parametrize("target", ["bought", "tier"])
@pytest.mark.parametrize("more", [{}, {"model.posterior": "diagonal"}, FIXED_GP])
@pytest.mark.slow
def test_repair_comes_to_the_retrained_model(train, tmp_path, target, more):
    config, users = table_config(tmp_path, target), SOME[1:]
    run, retrained = train(config, more), train(config, more, {"exclude_users": users})
    assert gap(run, retrained) > 1e-2
    receipt = trl_unlearn.forget(run, users)
    assert (receipt["method"], receipt["guarantee"], receipt["kept"]) == (
        "repair",
        "approximate",
        [],
    )
    assert gap(run, retrained) < 1e-5
    assert "forget/elbo" in curves(run)
    assert "eval/predictions" in events(run) | events(run / "private" / "events")
    assert "until it stopped changing" in receipt["reason"]


@pytest.mark.parametrize("more", [{}, FIXED_GP, NO_ROWS])
@pytest.mark.slow
def test_a_flow_forgets(train, tmp_path, more):
    config = table_config(tmp_path)
    run = train(
        config, more, "model.posterior=flow", "steps=80", "model.flow_layers=1", "eval.every=0"
    )
    trl_unlearn.forget(run, SOME, rows=config["data"]["path"])
    assert ratio(run) < (0.3 if more == NO_ROWS else 0.02)


@pytest.mark.parametrize(
    ("target", "more", "method"),
    [
        ("bought", {}, "retrain"),
        ("bought", SMALL_GP, "auto"),
        ("spent", {}, "auto"),
        ("tier", {}, "auto"),
    ],
)
def test_retraining_is_exact_bit_for_bit_and_mends_an_earlier_estimate(
    train, tmp_path, target, more, method
):
    config = table_config(tmp_path, target)
    run = train(config, more)
    assert trl_unlearn.forget(run, SOME[1:], method="sites")["guarantee"] == "approximate"
    assert trl_unlearn.forget(run, MARKED, method=method)["guarantee"] == "exact"
    rest = [row for row in people() if row["user_id"] not in SOME]
    assert model_bytes(run) == model_bytes(
        train(table_config(tmp_path, target, rows=rest, name="rest.csv"), more)
    )
    assert model_bytes(run) == model_bytes(train(run / "config.yaml"))


@pytest.mark.parametrize("more", [{}, NO_ROWS])
@pytest.mark.slow
def test_twenty_subtractions_are_exact(train, tmp_path, more):
    config, users = table_config(tmp_path, "spent"), [f"p{at}" for at in range(5, 25)]
    run = train(config, FIXED_GP, more)
    for user in users:
        receipt = trl_unlearn.forget(run, user, rows=config["data"]["path"])
        assert (receipt["method"], receipt["guarantee"]) == ("subtract", "exact")
    assert receipt["cost"] == {"rows_visited": 3, "rows_visited_to_retrain": 30}
    assert gap(run, train(config, FIXED_GP, {"exclude_users": users})) < 1e-10
    assert not trl_unlearn.audit(run)["refuted"]


@pytest.mark.parametrize("is_capped", [True, False])
@pytest.mark.slow
def test_twenty_estimates_in_a_row_beat_nothing_and_would_not_without_the_cap(
    train, tmp_path, monkeypatch, is_capped
):
    if not is_capped:
        right = unlearning.remove_sites
        monkeypatch.setattr(unlearning, "remove_sites", lambda old, rows, _: right(old, rows))
    rows = sorted(people(300), key=lambda row: row["b"])
    rows = [row | {"user_id": at // 8, "bought": int(row["a"] > 0)} for at, row in enumerate(rows)]
    config = table_config(tmp_path, rows=rows)
    run = train(config, NO_ROWS, "model.prior_scale=100", "data.standardise=false")
    for user in range(20):
        receipt = trl_unlearn.forget(run, user, rows=config["data"]["path"])
    assert receipt["kept"] == ["class names", "each remaining row's pull on the posterior"]
    assert (ratio(run) < 1) == is_capped


@pytest.mark.parametrize("more", [NO_ROWS, {"unlearning.relearn": False}])
def test_the_receipt_names_what_was_learned_and_kept(train, tmp_path, more):
    config = table_config(tmp_path, "spent")
    run = train(config, SMALL_GP, more)
    receipt = trl_unlearn.forget(run, SOME, rows=config["data"]["path"])
    assert receipt["kept"] == ["scaling", "the kernel", "the inducing points", "the noise"]
    assert (receipt["method"], receipt["guarantee"]) == ("subtract", "approximate")
    kl = trl_unlearn.audit(run)["runs"][0]["kl"]
    assert kl["unlearned"] == pytest.approx(kl["kept_settings"])
    assert kl["unlearned"]["erased"] < kl["nothing"]["erased"]


def test_a_subtraction_after_an_estimate_is_not_called_exact(train, tmp_path):
    config = table_config(tmp_path, "spent")
    run, path = train(config, FIXED_GP, NO_ROWS), config["data"]["path"]
    trl_unlearn.forget(run, SOME[1:], rows=path, method="reverse_kl")
    receipt = trl_unlearn.forget(run, MARKED, rows=path)
    assert (receipt["method"], receipt["guarantee"]) == ("subtract", "approximate")


@pytest.mark.parametrize("posterior", ["diagonal", "full"])
@pytest.mark.parametrize("method", ["auto", "eubo", "reverse_kl"])
@pytest.mark.slow
def test_the_erased_rows_alone_beat_doing_nothing(train, tmp_path, posterior, method):
    run = train(table_config(tmp_path), NO_ROWS, {"model.posterior": posterior})
    erased = write_csv(tmp_path / "erased.csv", [row for row in people() if row["user_id"] in SOME])
    receipt = trl_unlearn.forget(run, rows=erased, method=method)
    assert receipt["forgotten"] == len(SOME)
    assert ratio(run) < 0.6
    if method != "auto":
        assert 0 < receipt["lambda"] < 1
        assert not any(tag.startswith("forget/") for tag in curves(run))
    assert trl_unlearn.forget(run, rows=erased)["already_forgotten"] == len(SOME)


def test_a_collapse_changes_nothing_and_would_have_been_far_worse(train, tmp_path, monkeypatch):
    rows = [row | {"bought": int(row["a"] > 0)} for row in people()]
    run = train(table_config(tmp_path, rows=rows), "model.prior_scale=100")
    before, how = contents(run), {"method": "eubo", "threshold": 0}
    with pytest.raises(UserError, match=r"eubo collapses at lambda 0.*nothing has changed"):
        trl_unlearn.forget(run, SOME, **how)
    assert contents(run) == before
    monkeypatch.setattr(thresholds, "TOLERATED", 1e300)
    trl_unlearn.forget(run, SOME, **how)
    assert ratio(run) > 10
    assert trl_unlearn.audit(run)["refuted"]


def test_the_audit_refutes_a_subtraction_that_leaves_the_precision(train, tmp_path, monkeypatch):
    right = unlearning.subtract

    def wrong(old, elbo, erased):
        new, elbo = right(old, elbo, erased)
        return replace(new, precision=old.precision), elbo

    monkeypatch.setattr(unlearning, "subtract", wrong)
    run = train(table_config(tmp_path, "spent"), FIXED_GP)
    assert trl_unlearn.forget(run, MARKED)["guarantee"] == "exact"
    assert trl_unlearn.audit(run)["refuted"]


@pytest.mark.parametrize(
    ("more", "method"),
    [
        ({}, "auto"),
        ({}, "sites"),
        (NO_ROWS, "auto"),
        ({"unlearning.relearn": False}, "auto"),
        ({"seeds": [0, 1]}, "auto"),
    ],
)
def test_no_byte_of_the_person_is_left(train, tmp_path, more, method):
    config = table_config(tmp_path, "tier", WIDE)
    run = train(config, more, {"data.test_path": config["data"]["path"]})
    assert len(traces(run)) == (2 if more == NO_ROWS else 4)
    trl_unlearn.forget(run, MARKED, rows=config["data"]["path"], method=method)
    assert not traces(run)
    assert trl_unlearn.eval(run)["rows"] == 87
    assert not trl_unlearn.audit(run)["refuted"]


@pytest.mark.parametrize("fault", ["names", "rows"])
def test_the_byte_search_would_find_what_is_left(train, tmp_path, monkeypatch, fault):
    run = train(table_config(tmp_path, "tier", WIDE))
    if fault == "names":
        monkeypatch.setattr(Encoder, "only", lambda self, _: self)
    else:
        monkeypatch.setattr(transaction, "_written", lambda _: set())
        monkeypatch.setattr("trl_unlearn.methods.bayes.data.RowReader.store", lambda *_: None)
    trl_unlearn.forget(run, MARKED, method="sites")
    assert traces(run)


def test_the_audits_picture_is_private_and_goes_with_the_next_request(train, tmp_path, monkeypatch):
    def noting(models, rows, draw=audit.side_by_side):
        titles.append(list(models))
        return draw(models, rows)

    titles = []
    monkeypatch.setattr(audit, "side_by_side", noting)
    run = train(table_config(tmp_path))
    trl_unlearn.forget(run, SOME[1:])
    before = {path: held for path, held in contents(run).items() if "receipts" not in path.parts}
    assert trl_unlearn.audit(run)["runs"][0]["picture"] == str(run / "private" / "audit")
    ((_, picture),) = events(run / "private" / "audit")["audit/predictions"]
    assert picture.image.width > picture.image.height
    assert titles == [["unlearned", "retrained"]]
    assert before.items() <= contents(run).items()
    trl_unlearn.forget(run, MARKED)
    assert not contents(run / "private" / "audit")


def test_an_audit_without_the_erased_rows_is_a_rehearsal(train, tmp_path):
    unnamed = [{name: row[name] for name in ("a", "b", "bought")} for row in people()]
    run = train(table_config(tmp_path, rows=unnamed))
    trl_unlearn.forget(run, [0, 1], by_row=True)
    table_config(tmp_path, rows=unnamed[2:])
    result = trl_unlearn.audit(run)
    assert (result["rehearsal"], result["erased_rows"], result["remaining_rows"]) == (True, 8, 80)
    result = trl_unlearn.audit(run, data=write_csv(tmp_path / "old.csv", unnamed))
    assert (result["rehearsal"], result["erased_rows"]) == (False, 2)


@pytest.mark.parametrize("more", [{}, NO_ROWS])
def test_rows_without_ids_are_found_by_what_they_say(train, tmp_path, more):
    rows = [{name: row[name] for name in ("a", "b", "spent")} for row in people()]
    rows[9] = rows[8]
    config = table_config(tmp_path, "spent", rows=rows)
    run, erased = train(config, FIXED_GP, more), tmp_path / "erased.json"
    erased.write_text(json.dumps([dict(reversed(rows[at].items())) for at in (30, 8)]))
    assert trl_unlearn.forget(run, rows=erased)["forgotten"] == 2
    assert (
        gap(run, train(config, FIXED_GP, {"exclude_users": [8, 30], "data.user_column": None}))
        < 1e-10
    )
    with pytest.raises(UserError, match="1 of its 2 rows are not among the run's"):
        trl_unlearn.forget(run, rows=erased)


def test_someone_whose_rows_were_never_fitted_goes_without_a_change(train, tmp_path):
    rows = [row | {"spent": ""} if row["user_id"] == MARKED else row for row in people()]
    run = train(table_config(tmp_path, "spent", WIDE, rows))
    before = model_bytes(run)
    assert trl_unlearn.forget(run, MARKED)["guarantee"] == "exact"
    assert model_bytes(run) == before
    assert not traces(run)


def test_requests_that_cannot_be_honoured_change_nothing(train, tmp_path):
    hers = [row for row in people() if row["user_id"] == MARKED]
    config = table_config(tmp_path)
    run = train(config, NO_ROWS)
    before = contents(run)

    def file(rows):
        return {"rows": write_csv(tmp_path / "erased.csv", rows)}

    for request, message in (
        (lambda: {"users": MARKED}, "keeps no rows"),
        (lambda: file(hers[:2]), "lacks 1 of the 3 rows"),
        (lambda: file([*hers[:2], hers[2] | {"a": 9}]), "lacks 1 of the 3 rows"),
        (lambda: file([hers[0] | {"user_id": "nobody"}]), "has no 'nobody'"),
        (lambda: file([{"a": 1, "b": 1, "bought": "no"}]), "no column 'user_id'"),
        (lambda: file(people()), "no row would be left"),
        (lambda: file(hers) | {"method": "repair"}, "needs the remaining rows"),
        (lambda: file(hers) | {"method": "subtract"}, "is for regression"),
        (lambda: file(hers) | {"method": "magic"}, "should be one of"),
        (lambda: file(hers) | {"threshold": 0.1}, "lambda is for"),
        (lambda: file(hers) | {"method": "eubo", "threshold": 2}, "below 1"),
    ):
        with pytest.raises(UserError, match=message):
            trl_unlearn.forget(run, **request())
    assert contents(run) == before


def test_an_agent_takes_no_method(train):
    run = train(TINY, "method=sharded", "unlearning.shards=2")
    with pytest.raises(UserError, match="for Bayesian runs"):
        trl_unlearn.forget(run, "0", method="sites")


def test_rows_that_differ_in_the_tenth_digit_are_told_apart(train, tmp_path):
    rows = [{"account": 10**9 + at, "bought": at % 2} for at in range(20)]
    config = table_config(tmp_path, features=["account"], rows=rows)
    config["data"]["user_column"] = None
    run = train(config)
    trl_unlearn.forget(run, rows=write_csv(tmp_path / "erased.csv", [rows[6]]), method="retrain")
    assert model_bytes(run) == model_bytes(train(config, {"exclude_users": [6]}))


def test_a_column_that_one_person_filled_keeps_no_value_of_theirs(train, tmp_path):
    rows = [row if row["user_id"] == MARKED else row | {"income": ""} for row in people()]
    config = table_config(tmp_path, features=WIDE, rows=rows)
    run = train(config, NO_ROWS)
    trl_unlearn.forget(run, MARKED, rows=config["data"]["path"])
    assert not traces(run)


def test_the_only_member_of_one_of_two_classes_can_go(train, tmp_path):
    rows = [row if row["user_id"] == MARKED else row | {"tier": "low"} for row in people()]
    run = train(table_config(tmp_path, "tier", rows=rows))
    assert "class names" in trl_unlearn.forget(run, MARKED)["kept"]
    assert not traces(run)


def test_the_audit_bears_another_devices_rounding(train, tmp_path, tiny_model, monkeypatch):
    table = train(table_config(tmp_path), SMALL_GP)
    more = {"reward.backbone": tiny_model("bert"), "data.generate.rows": 40, "device": "cpu"}
    texts = train("bayes_reward", more)
    for run, user in ((table, MARKED), (texts, "0")):
        assert trl_unlearn.forget(run, user, method="retrain")["guarantee"] == "exact"

    def round_otherwise(owner, name, error):
        right, rng = getattr(owner, name), np.random.default_rng(0)

        def rounded(*arguments):
            values = right(*arguments)
            return values * (1 + error * rng.uniform(-1, 1, values.shape))

        monkeypatch.setattr(owner, name, rounded)

    round_otherwise(Encoder, "inputs", 1e-14)
    round_otherwise(Embedder, "__call__", 1e-3)  # As TF32 does.
    for run in (table, texts):
        result = trl_unlearn.audit(run)
        assert not result["rehearsal"]
        assert not result["refuted"]
