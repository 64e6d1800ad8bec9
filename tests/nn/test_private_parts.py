"""The public private estimators: their sensitivity, their account, and the trainer's agreement."""

import copy
import json
import math
from contextlib import nullcontext

import dp_accounting
import numpy as np
import pytest
import torch
from torch import nn

from trl_unlearn import RunError, UserError
from trl_unlearn.core import seeding
from trl_unlearn.nn import PrivateGradients, SparseEstimator, accountant, dp_sgd
from trl_unlearn.ops.preferences import preference_loss
from trl_unlearn.privacy.dp_sgd import DenseEstimator
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.network_gradients import NetworkComparisons
from trl_unlearn.privacy.pair_gradients import LinearComparisons
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards.learner import OptimiserSettings, RewardLearner
from trl_unlearn.rewards.scorers import Inputs, feature_scorer

pytestmark = pytest.mark.usefixtures("seeded_noise")
CLIP, WIDTH = 0.01, 6
TRUTH = torch.tensor([2.0, -2.0, *[0.0] * 38])


def votes(pairs, width=WIDTH, seed=0):
    rng = torch.Generator().manual_seed(seed)
    first, second = torch.rand(2, pairs, width, generator=rng)
    wins = torch.rand(pairs, 1, generator=rng) < ((first - second) @ TRUTH[:width, None]).sigmoid()
    return first.where(wins, second), second.where(wins, first)


def mlp(*middle):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(WIDTH, 5), *middle, nn.Tanh(), nn.Linear(5, 1))


def dense(network=None, rows=None, **how):
    how = {"users": None, "epsilon": 2, "steps": 4} | how
    return PrivateGradients(network or mlp(), *(rows or votes(12)), **how)


def sparse(head=None, rows=None, **how):
    how = {"users": None, "epsilon": 2, "steps": 4, "sparsity": 2} | how
    return SparseEstimator(head or nn.Linear(WIDTH, 1), *(rows or votes(12)), **how)


def step(estimator):
    return estimator.step() if isinstance(estimator, SparseEstimator) else estimator.backward()


def flat_gradient(network):
    return torch.cat([each.grad.flatten() for each in network.parameters() if each.requires_grad])


@pytest.fixture
def sum_of(monkeypatch):
    """Gives the sum of one step on all the units, as it is before its noise, in clips."""
    sums = []
    monkeypatch.setattr(dp_sgd, "set_noisy_gradients", lambda _, total, *__: sums.append(total))

    def run(network, rows, **how):
        dense(network, rows, clip=CLIP, **how).backward()
        return sums.pop() / CLIP

    return run


def effect_of_a_user(sum_of, network, scale=100.0, pairs_per_pass=3):
    """The user has 7 votes, spread among the others' and over several passes."""
    (chosen, rejected), users = votes(20), np.array([5, 0, 1] * 6 + [5, 9])
    others = users != 5
    chosen[~others], rejected[~others] = scale * chosen[0], rejected[0].clone()
    everyone = sum_of(network, (chosen, rejected), users=users, pairs_per_pass=pairs_per_pass)
    rows = chosen[others], rejected[others]
    rest = sum_of(network, rows, users=users[others], pairs_per_pass=pairs_per_pass)
    return float((everyone - rest).norm())


class Centring(nn.Module):
    """Mixes the rows of its batch, and remembers them, under a name that no check knows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, rows):
        self.mean = (self.mean + rows.detach().mean(0)) / 2
        return rows - self.mean


def test_a_unit_does_not_shift_the_random_draws_of_the_others(sum_of, monkeypatch):
    network = mlp(nn.Identity())
    network[1].forward = lambda rows: nn.functional.dropout(rows, 0.2)  # On in every mode.
    with pytest.raises(UserError, match="set pairs_per_pass=1"):
        effect_of_a_user(sum_of, network)
    assert effect_of_a_user(sum_of, network, 1.0, 1) == pytest.approx(1, abs=1e-3)
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())
    assert effect_of_a_user(sum_of, network, 1.0, 1) != pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("pairs_per_pass", [1, 3])
@pytest.mark.parametrize("middle", [nn.Identity, nn.Dropout, Centring])
def test_a_user_moves_the_sum_by_the_clip_whatever_the_layers(sum_of, middle, pairs_per_pass):
    network = mlp(middle())
    assert effect_of_a_user(sum_of, network, 100.0, pairs_per_pass) == pytest.approx(1, abs=1e-3)
    assert all(layer.training for layer in network.modules())
    assert not any(each.any() for each in network.buffers())


def test_a_user_clipped_in_pieces_would_be_noticed(sum_of, monkeypatch):
    monkeypatch.setattr(dp_sgd, "sums_by_owner", lambda blocks: (rows for rows, _ in blocks))
    assert effect_of_a_user(sum_of, mlp()) > 2


def test_a_layer_that_kept_what_it_saw_would_be_noticed(sum_of, monkeypatch):
    network = mlp(Centring())
    monkeypatch.setattr(dp_sgd, "_slots", nn.Module.named_parameters)
    assert effect_of_a_user(sum_of, network, pairs_per_pass=1) != pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_a_user_whose_gradient_is_not_finite_adds_nothing(sum_of, fault):
    assert effect_of_a_user(sum_of, mlp(), fault) < 1e-4


def test_half_precision_does_not_loosen_the_clip(sum_of):
    rows = tuple(each.bfloat16() for each in votes(5))
    assert sum_of(mlp().bfloat16(), rows, users=["ann"] * 5).norm() == pytest.approx(1, abs=1e-3)


def test_an_id_is_one_person_as_a_number_a_text_or_a_tensor(sum_of):
    users = [7, "7", torch.tensor(7), np.int64(7)]
    assert sum_of(mlp(), votes(4), users=users).norm() == pytest.approx(1, abs=1e-3)


def test_a_recurrent_network_on_tokens_gets_autograds_gradient(sum_of):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.read = nn.Embedding(9, 3), nn.GRU(3, 1, batch_first=True)

        def forward(self, tokens):
            return self.read(self.embed(tokens))[0][:, -1]

    network, (chosen, rejected) = Reader(), torch.arange(8).view(2, 1, 4)
    total = sum_of(network, (chosen, rejected), pairs_per_pass=1)
    assert_is_autograds(total, network, chosen, rejected)
    with pytest.raises(UserError, match="set pairs_per_pass=1"):
        sum_of(network, (chosen.repeat(3, 1), rejected.repeat(3, 1)))
    with pytest.raises(RuntimeError, match="indices"):  # A fault that is not vmap's stays itself.
        sum_of(network, (chosen.float(), rejected.float()))


def assert_is_autograds(total, network, chosen, rejected):
    preference_loss(network(chosen) - network(rejected)).mean().backward()
    plain = flat_gradient(network)
    torch.testing.assert_close(total.float(), plain / max(plain.norm(), CLIP), atol=1e-3, rtol=0)


@pytest.mark.parametrize("pairs_per_pass", [1, 3])
def test_a_layer_used_twice_and_a_tied_weight_stay_the_networks_own(sum_of, pairs_per_pass):
    twice, tied = nn.Linear(5, 5), nn.Linear(5, 5)
    tied.weight = twice.weight
    twice.register_buffer("note", torch.zeros(1))
    network, rows = mlp(twice, tied, twice), votes(5)
    before = network.state_dict(keep_vars=True)
    total = sum_of(network, rows, users=["ann"] * 5, pairs_per_pass=pairs_per_pass)
    assert all(each is before[name] for name, each in network.state_dict(keep_vars=True).items())
    assert_is_autograds(total, network, *rows)


def test_an_adapter_that_eval_would_merge_is_trained(sum_of):
    class Adapted(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

        def forward(self, rows):
            return rows @ (self.weight.detach() if self.is_merged else self.weight).T + self.bias

    network, rows = mlp(Adapted(5, 5)), votes(5)
    assert_is_autograds(sum_of(network, rows, users=["ann"] * 5), network.train(), *rows)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*nested tensors")
def test_torchs_transformer_with_padding_gets_autograds_gradient(sum_of, is_frozen):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True)
            self.embed, self.read = nn.Embedding(9, 4), nn.TransformerEncoder(layer, 1)

        def forward(self, tokens):
            return self.head(self.read(self.embed(tokens), src_key_padding_mask=tokens == 0)[:, 0])

    network, rows = Reader().requires_grad_(not is_frozen), torch.arange(12).view(2, 2, 3) % 9
    network.head, rows = nn.Linear(4, 1), rows.sort(descending=True).values
    assert_is_autograds(sum_of(network, tuple(rows), users=["ann"] * 2), network, *rows)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_large_network_holds_fewer_gradients_at_once(sum_of, monkeypatch):
    whole, held, by_owner = sum_of(mlp(), votes(20)), [], dp_sgd.sums_by_owner
    monkeypatch.setattr(dp_sgd, "GRADIENT_FLOATS", 3 * len(whole))
    monkeypatch.setattr(
        dp_sgd, "sums_by_owner", lambda blocks: held.extend(blocks) or by_owner(held)
    )
    torch.testing.assert_close(sum_of(mlp(), votes(20)), whole, atol=1e-4, rtol=0)
    assert max(len(rows) for rows, _ in held) == 3


@pytest.mark.parametrize("hidden", [[], [5]])
@pytest.mark.parametrize("users", [None, np.arange(60) % 9])
def test_the_trainers_fast_gradients_are_the_same(hidden, users, monkeypatch):
    monkeypatch.setattr(seeding, "secret_generator", lambda: np.random.default_rng(1))
    (chosen, rejected), rows, scorer = votes(60), np.arange(60), feature_scorer(WIDTH, hidden, 0)
    most = None if users is None else 4
    how = {"epsilon": 50, "batch_size": 6, "clip": 0.2, "votes_per_user": most, "delta": 1e-11}
    (public := dense(scorer, (chosen, rejected), users=users, **how)).backward()
    expected = flat_gradient(scorer)

    comparisons = LinearComparisons(scorer.head, chosen - rejected)
    if hidden:
        take = Inputs.from_features(torch.cat([chosen, rejected])).take
        comparisons = NetworkComparisons(scorer, take, rows, rows + 60, 7)
    labels = Labels(60, 0.0, False, np.random.default_rng(0))
    units = PrivacyUnits.from_keys(rows if users is None else users, most)
    optimiser, secret = torch.optim.SGD(comparisons.weights, 0), np.random.default_rng(1)
    plan = public.accountant.plan
    DenseEstimator(plan, comparisons, labels, units, optimiser, 0, secret).update(0)
    assert plan.sample_rate < 1
    torch.testing.assert_close(
        torch.cat([each.grad.flatten() for each in comparisons.weights]), expected
    )


def test_the_trainers_sparse_weights_are_the_same_bit_for_bit(monkeypatch):
    def stream():
        """Each part that draws starts at the same place, as the trainer's labels draw first."""
        return copy.deepcopy(after_labels)

    (after_labels := np.random.default_rng(1)).random(200)
    (chosen, rejected), users = votes(200), np.arange(200) % 10
    ours, theirs = feature_scorer(WIDTH, [], 0), feature_scorer(WIDTH, [], 0)
    monkeypatch.setattr(seeding, "secret_generator", stream)
    public = sparse(ours.head, (chosen, rejected), users=users, steps=6)
    for _ in range(6):
        public.step()

    monkeypatch.setattr(seeding, "secret_generator", lambda: np.random.default_rng(1))
    parts = LinearComparisons(theirs.head, chosen - rejected), PrivacyUnits.from_keys(users)
    learner = RewardLearner(
        public.accountant.plan, theirs, *parts, OptimiserSettings(4, False, 1, 0)
    )
    for number in range(6):
        learner.update(number)
    assert ours.head.weight.count_nonzero() == 2
    assert torch.equal(ours.head.weight, theirs.head.weight)


def test_the_epsilon_is_true_of_the_noise_and_the_sampling_that_are_seen(monkeypatch):
    """Each unit has a weight of its own, and the other weights get noise alone."""
    units, idle, steps, sampled = 200, 4000, 10, []
    network, sample = nn.Linear(units + idle, 1, bias=False), PrivacyUnits.sample
    monkeypatch.setattr(
        PrivacyUnits, "sample", lambda *how: sampled.append(sample(*how)) or sampled[-1]
    )
    chosen = torch.eye(units, units + idle)
    private = dense(network, (chosen, 0 * chosen), steps=steps, batch_size=60, clip=CLIP)
    noise = []
    for _ in range(steps):
        private.backward()
        noise.append(network.weight.grad[0, units:] * private.accountant.plan.expected_batch / CLIP)
    plan, sizes = private.accountant.plan, list(map(len, sampled))
    assert np.mean(sizes) / units == pytest.approx(plan.sample_rate, abs=0.03)
    assert len(set(sizes)) > 3
    assert torch.stack(noise).corrcoef().triu(1).abs().max() < 0.1

    gaussian = dp_accounting.GaussianDpEvent(float(torch.stack(noise).std()))
    reference = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    reference.compose(dp_accounting.PoissonSampledDpEvent(plan.sample_rate, gaussian), steps)
    found = reference.get_epsilon(private.accountant.delta) + plan.count_epsilon
    assert found == pytest.approx(private.accountant.epsilon, rel=0.02)
    assert 1.98 < private.accountant.epsilon <= 2


def test_an_empty_batch_is_a_counted_step_of_noise(monkeypatch):
    monkeypatch.setattr(PrivacyUnits, "sample", lambda *_: np.zeros(0, int))
    (private := dense(network := mlp())).backward()
    assert flat_gradient(network).all()
    assert private.accountant.steps_taken == 1


def test_backward_replaces_a_gradient_that_was_not_private():
    private = dense(network := mlp())
    (math.nan * network(votes(3)[0])).sum().backward()
    private.backward()
    assert flat_gradient(network).isfinite().all()


@pytest.mark.parametrize("make", [dense, sparse])
class TestTheAccount:
    def test_it_rises_to_the_budget_and_then_refuses(self, make):
        spent = [(private := make()).accountant.epsilon]
        while private.accountant.steps_left:
            assert step(private) is None
            spent.append(private.accountant.epsilon)
        assert spent == sorted(set(spent))
        assert (len(spent), spent[0], spent[-1]) == (5, 0, pytest.approx(2, abs=0.01))
        with pytest.raises(RunError, match="budget is spent"):
            step(private)

    def test_the_exact_count_sets_nothing(self, make, monkeypatch):
        counts = {make(rows=votes(300)).accountant.plan.units for _ in range(4)}
        assert len(counts) > 1
        paid = []
        monkeypatch.setattr(accountant, "noisy_count", lambda _, cost, __: paid.append(cost) or 50)
        few, many = (make(rows=votes(pairs)).accountant for pairs in (10, 300))
        assert few.plan == many.plan
        assert few.state_dict() == many.state_dict()
        assert paid == [few.epsilon] * 2

    def test_a_loaded_run_goes_on_and_draws_no_second_count(self, make, monkeypatch):
        step(first := make())
        monkeypatch.delattr(accountant, "noisy_count")
        (second := make()).load_state_dict(early := first.state_dict())
        assert second.accountant.epsilon == first.accountant.epsilon > 0
        step(second)
        second.load_state_dict(early)
        assert second.accountant.steps_left == 2
        assert json.loads(json.dumps(state := second.accountant.state_dict())) == state

    def test_it_cannot_be_reset_swapped_or_copied(self, make):
        unused = make().state_dict()
        step(first := make(rows=votes(300)))
        step(other := make())
        first.load_state_dict(unused)
        assert first.accountant.steps_taken == 1
        with pytest.raises(UserError, match="budget of its own"):
            other.load_state_dict(first.state_dict())
        for change in ({"epsilon": 3}, {"steps": 9}, {"users": range(12)}, {"clip": 2}):
            with pytest.raises(UserError, match="the saved run has"):
                make(**change).load_state_dict(first.state_dict())
        with pytest.raises(TypeError, match="spend the privacy budget again"):
            copy.deepcopy(first)

    def test_votes_that_are_not_finite_get_a_warning(self, make, caplog):
        make(rows=(rows := votes(12)))
        assert not caplog.records
        rows[1][:, 0] = math.nan
        make(rows=rows)
        assert "NaN or infinity" in caplog.text

    def test_too_few_people_get_a_warning(self, make, caplog):
        step(make(users=range(12)))
        assert "mostly noise" in caplog.text
        step(make(users=range(12), delta=0.1))
        assert "one user to be exposed" in caplog.text

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"epsilon": math.inf}, "epsilon must"),
            ({"delta": 0}, "delta must"),
            ({"clip": math.nan}, "clip must"),
            ({"steps": 2.5}, "steps must"),
            ({"users": "ann"}, "one id for each pair"),
            ({"users": dict.fromkeys(range(12), "ann")}, "one id for each pair"),
            ({"users": [1, 2]}, "has 2 ids"),
            ({"users": [None] * 12}, "not None"),
            ({"users": np.full(12, np.nan)}, "not nan"),
            ({"rows": (torch.ones(3, WIDTH), torch.ones(2, WIDTH))}, "one shape"),
            ({"rows": (np.ones((3, WIDTH)),) * 2}, "must be tensors"),
        ],
    )
    def test_a_mistake_is_named(self, make, change, message):
        with pytest.raises(UserError, match=message):
            make(**change)


def test_torchs_seed_does_not_fix_the_noise(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(accountant, "noisy_count", lambda *_: 50)
    gradients, weights = [], []
    for _ in range(2):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            dense(network := mlp()).backward()
            sparse(head := nn.Linear(WIDTH, 1)).step()
        gradients.append(flat_gradient(network))
        weights.append(head.weight)
    assert not torch.equal(*gradients)
    assert not torch.equal(*weights)


def test_layers_that_learn_outside_the_gradient_are_refused():
    private = dense(network := mlp(nn.BatchNorm1d(5)).eval())
    private.backward()
    network.train()
    for refused in (private.backward, lambda: dense(network)):
        with pytest.raises(UserError, match="normalises by its batch"):
            refused()
    with pytest.raises(UserError, match="max_norm"):
        dense(nn.Embedding(3, 1, max_norm=1))
    with pytest.raises(UserError, match="sparse=False"):
        dense(nn.Embedding(3, 1, sparse=True))
    with pytest.raises(UserError, match="one reward for each"):
        dense(nn.Linear(WIDTH, 2)).backward()


def test_a_plain_loop_learns_the_reward():
    network = nn.Linear(WIDTH, 1)
    private = dense(network, votes(3000), users=np.arange(3000) // 2, steps=40, pairs_per_pass=3000)
    optimiser = torch.optim.SGD(network.parameters(), 4)
    while private.accountant.steps_left:
        private.backward()
        optimiser.step()
    assert (network.weight - TRUTH[:WIDTH]).norm() < 0.7


def test_the_sparse_estimator_starts_from_the_head_as_it_is_at_the_first_step():
    private = sparse(head := nn.Linear(WIDTH, 1), lr=1e-6)
    head.weight.data = TRUTH[None, :WIDTH].clone()
    private.step()
    torch.testing.assert_close(head.weight[0], TRUTH[:WIDTH], atol=1e-3, rtol=0)


def test_the_sparse_estimator_finds_the_support_across_a_restart():
    rows, head = votes(6000, 40), nn.Linear(40, 1)
    rows[0][0] = math.nan
    first = sparse(head, rows, steps=60)
    for _ in range(30):
        first.step()
    (second := sparse(head := nn.Linear(40, 1), rows, steps=60)).load_state_dict(first.state_dict())
    second.step()
    assert (head.weight - TRUTH).norm() < 0.7
    while second.accountant.steps_left:
        second.step()
    assert head.weight[0].nonzero().flatten().tolist() == [0, 1]
    assert (head.weight - TRUTH).norm() < 0.5
