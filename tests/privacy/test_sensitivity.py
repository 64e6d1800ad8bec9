"""One unit moves a sum no further than the noise assumes, and wrong variants move it more."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from reward_helpers import ARCHITECTURES, save_tiny_model

from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.preferences import Exchange, Preferences
from trl_unlearn.methods.reward.texts import TextProblem
from trl_unlearn.ops.preferences import preference_loss
from trl_unlearn.privacy import books, network_gradients
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.mechanisms import clipped_sum
from trl_unlearn.privacy.network_gradients import NetworkComparisons
from trl_unlearn.privacy.pair_gradients import LinearComparisons
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards.scorers import Inputs, feature_scorer
from trl_unlearn.rewards.sparse import BoundedGradients
from trl_unlearn.rewards.text import TextBody
from trl_unlearn.rewards.text_models import TextModel
from trl_unlearn.rewards.tuning import checkpoint_layers, is_separable

CLIP, WIDTH, ROUNDING = 0.7, 4, 1e-4
OWNERS = {"pair": np.arange(7), "user": np.array([2, 0, 0, 1, 0, 0, 0])}


def true_labels(pairs):
    return Labels(pairs, 0.0, False, np.random.default_rng(0))


def on_features(kind, responses):
    """`responses` is `[pairs, 2, WIDTH]`."""
    scorer = feature_scorer(WIDTH, [3] if kind == "mlp" else [], 0)
    responses = torch.tensor(responses, dtype=torch.float32)
    if kind != "mlp":
        scorer.head.weight.data.copy_(torch.tensor([[0.3, 0.0, -0.2, 0.1]]))
        return LinearComparisons(scorer.head, responses[:, 0] - responses[:, 1])
    rows = 2 * np.arange(len(responses))
    return NetworkComparisons(
        scorer, Inputs.from_features(responses.flatten(0, 1)).take, rows, rows + 1, 2
    )


def fast_sum(comparisons, owners, clip=CLIP):
    units = PrivacyUnits.from_keys(owners)
    return comparisons.sum_of_clipped(units.rows, true_labels(len(owners)), units, clip)


def looped_gradients(comparisons, rows, loss):
    """Plain autograd, on one pair at a time."""
    gradients = [
        torch.autograd.grad(
            loss(comparisons.margins(row)).sum(), comparisons.weights, materialize_grads=True
        )
        for row in rows[:, None]
    ]
    return torch.stack([torch.cat([part.flatten() for part in each]) for each in gradients])


def assert_equal_to_a_loop(comparisons, owners, share=1e-4):
    each = looped_gradients(comparisons, np.arange(len(owners)), preference_loss)
    means = [each[owners == owner].mean(0) for owner in set(owners)]
    clip = float(np.median([mean.norm() for mean in means]))  # Some are cut, and some are not.
    assert clip > 0
    slow = sum(mean * min(1, clip / (mean.norm() + 1e-12)) for mean in means)
    torch.testing.assert_close(
        fast_sum(comparisons, owners, clip), slow.double(), rtol=1e-3, atol=share * clip
    )


@pytest.mark.parametrize("unit", OWNERS)
@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_feature_gradients_equal_a_loop(kind, unit):
    responses = np.random.default_rng(0).normal(size=(7, 2, WIDTH))
    assert_equal_to_a_loop(on_features(kind, responses), OWNERS[unit])


def on_texts(folder, tune, beta=None, dtype=torch.float32):
    """Seven pairs of a few tokens, so that the books of most layers are kept, and not formed."""
    kind = TextModel(tune, 2, False, 99, beta)
    backbone = kind.load_backbone(folder, dtype)
    assert is_separable(kind.scorer(backbone, 0), backbone)
    texts = ["".join(np.random.default_rng(n).choice(list("abc"), 1 + n % 3)) for n in range(14)]
    tokens = kind.tokens(backbone, [Exchange(chr(100 + n), each) for n, each in enumerate(texts)])
    take, sides = tokens.inputs(4, torch.device("cpu")).take, tokens.places.reshape(2, 7)
    comparisons = NetworkComparisons(kind.scorer(backbone, 0), take, *sides, 2)
    rng = torch.Generator().manual_seed(0)
    for weight in comparisons.weights:
        weight.data += 0.1 * torch.randn(weight.shape, generator=rng)
    return comparisons


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize(
    ("architecture", "beta"), [*((each, None) for each in ARCHITECTURES), ("gpt2", 1), ("llama", 1)]
)
def test_text_gradients_equal_a_loop(tiny_model, monkeypatch, architecture, beta, tune):
    comparisons = on_texts(tiny_model(architecture), tune, beta)
    for owners in OWNERS.values():
        assert_equal_to_a_loop(comparisons, owners)
    assert checkpoint_layers(comparisons.scorer)
    monkeypatch.setattr(network_gradients, "FORMED_FLOATS", 1)  # As in a large model.
    assert_equal_to_a_loop(comparisons, OWNERS["user"])


@pytest.mark.parametrize("tune", ["lora", "full"])
@pytest.mark.parametrize("beta", [None, 1])
def test_bfloat16_is_clipped_in_float32_in_passes_of_one_shape(tiny_model, beta, tune):
    comparisons, rows = on_texts(tiny_model("gpt2"), tune, beta, torch.bfloat16), []
    comparisons.fills_passes = True
    assert {each.dtype for each in comparisons.weights} == {torch.float32}
    assert_equal_to_a_loop(comparisons, OWNERS["user"], 0.05)
    comparisons.scorer.register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    assert 0.99 < fast_sum(comparisons, np.arange(1), 0.01).norm() / 0.01 <= 1 + ROUNDING
    assert rows == [4]


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_bfloat16_embeds_and_scores_in_shapes_that_no_other_text_changes(
    tiny_model, monkeypatch, tune
):
    def shapes(pairs, dtype):
        found, at, forward = set(), 2 * np.arange(pairs), TextBody.forward
        items = [Exchange("", f"{chr(97 + n)}b") for n in range(2 * pairs)]
        splits = dict.fromkeys(("train", "test"), Preferences(items, at, at + 1, ["a"] * pairs))
        own = {"reward": {"backbone": tiny_model("gpt2"), "tune": tune, "dtype": dtype}}
        problem = TextProblem(load_config("reward_text", own), splits, torch.device("cpu"), None)
        with monkeypatch.context() as patch:
            patch.setattr(TextBody, "forward", lambda *x: found.add(x[1].shape) or forward(*x))
            phase = tune == "head" and problem.embedding(["train", "test"], True, None, None)
            while phase and phase.step < phase.steps:
                phase.advance(1)
            assert len(problem.test_rewards(problem.build(0)[0])) == 2 * pairs
        return found

    assert shapes(1, "bfloat16") == shapes(11, "bfloat16")
    assert shapes(1, "float32") != shapes(11, "float32")


def test_a_tied_weight_clipped_as_two_would_be_noticed(tiny_model, monkeypatch):
    comparisons, whole = on_texts(tiny_model("gpt2"), "full", 1), books.squared_norms
    monkeypatch.setattr(books, "squared_norms", lambda uses: sum(whole([each]) for each in uses))
    with pytest.raises(AssertionError):
        assert_equal_to_a_loop(comparisons, OWNERS["pair"])


@given(seed=st.integers(0, 10**6), apart=st.sampled_from([0, 1e-6, 1e-4, 1e-2]))
def test_a_pair_whose_gradients_nearly_cancel_keeps_to_the_clip(seed, apart):
    rng, scorer = torch.Generator().manual_seed(seed), feature_scorer(40, [40], 0)
    first = 1e4 * torch.randn(1, 40, generator=rng)
    both = torch.cat([first, first * (1 + apart * torch.randn(1, 40, generator=rng))])
    pair = NetworkComparisons(scorer, Inputs.from_features(both).take, *np.arange(2)[:, None], 1)
    assert fast_sum(pair, np.arange(1)).norm() <= CLIP * (1 + ROUNDING)


@pytest.mark.parametrize("unit", OWNERS)
def test_a_unit_that_is_not_finite_adds_nothing(unit):
    responses, owners = np.random.default_rng(0).normal(size=(7, 2, WIDTH)), OWNERS[unit]
    stays, responses[0, 0, 0], responses[1, 1, 1] = ~np.isin(owners, owners[:2]), np.nan, np.inf
    others = fast_sum(on_features("mlp", responses[stays]), owners[stays])
    torch.testing.assert_close(
        fast_sum(on_features("mlp", responses), owners), others, atol=1e-6, rtol=0
    )


class Borrowing(torch.nn.Module):
    """It uses a layer's weight without calling that layer, so its books miss that."""

    def __init__(self):
        super().__init__()
        self.inner = feature_scorer(WIDTH, [WIDTH], 0)

    def forward(self, rows):
        return self.inner(rows @ self.inner.body[0].weight)


class Mixing(Borrowing):
    """It takes a table that all rows share through a layer, and adds too little of it to show."""

    def forward(self, rows):
        return self.inner(rows + 1e-3 * self.inner.body[0](torch.eye(4, WIDTH)).sum(0))


@pytest.mark.parametrize("kind", [Borrowing, Mixing])
def test_a_network_whose_books_are_wrong_takes_one_unit_at_a_time(kind):
    features, rows = (
        torch.randn(14, WIDTH, generator=torch.Generator().manual_seed(0)),
        np.arange(7),
    )
    pairs = NetworkComparisons(kind(), Inputs.from_features(features).take, rows, rows + 7, 2)
    pairs.is_separable = network_gradients.books_are_right(pairs, 0.01)
    assert not pairs.is_separable
    for owners in OWNERS.values():
        assert_equal_to_a_loop(pairs, owners)


def neighbours(seed, unit, scale):
    """Data, the same with one more unit, and the same with that unit replaced."""
    rng = np.random.default_rng(seed)
    owners, votes = OWNERS[unit], 1 if unit == "pair" else int(rng.integers(1, 9))
    rest = rng.normal(size=(len(owners), 2, WIDTH))
    extra = scale * (rng.normal(size=(1, 2, WIDTH)) + 0.1 * rng.normal(size=(votes, 2, WIDTH)))
    joined = np.concatenate([2 * owners, np.full(votes, 1)])
    return (rest, owners), *(
        (np.concatenate([rest, each]), joined) for each in (extra, extra[:, ::-1])
    )


cases = {
    "seed": st.integers(0, 10**6),
    "unit": st.sampled_from(list(OWNERS)),
    "scale": st.sampled_from([0.01, 1, 100, 1e14]),
}


def movements(kind, seed, unit, scale):
    without, added, replaced = (
        fast_sum(on_features(kind, responses), owners)
        for responses, owners in neighbours(seed, unit, scale)
    )
    return (added - without).norm() / CLIP, (added - replaced).norm() / CLIP


@given(kind=st.sampled_from(["linear", "mlp"]), **cases)
def test_adding_a_unit_moves_the_sum_by_the_clip_and_replacing_by_twice(kind, seed, unit, scale):
    on_adding, on_replacing = movements(kind, seed, unit, scale)
    assert on_adding <= 1 + ROUNDING
    assert on_replacing <= 2 + ROUNDING


def test_a_user_clipped_in_pieces_would_be_noticed(monkeypatch):
    monkeypatch.setattr(network_gradients, "sums_by_owner", lambda blocks: (at for at, _ in blocks))
    assert max(movements("mlp", seed, "user", 100)[0] for seed in range(5)) > 2


@pytest.fixture(scope="module")
def reads_padding(tmp_path_factory):
    """FNet mixes all positions by a Fourier transform, and has no attention mask."""
    folder = save_tiny_model("bert", tmp_path_factory.mktemp("fnet"))
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = transformers.FNetConfig(vocab_size=105, num_labels=1, initializer_range=0.3, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.FNetForSequenceClassification(config).save_pretrained(folder)
    return folder


def effect_on_the_others(backbone, unit):
    """How far the first unit moves the rest of the sum, in clips. Every pass shifts."""
    rng, config = np.random.default_rng(0), {"reward.backbone": backbone, "reward.micro_batch": 4}
    texts = ["a", "b", *("".join(rng.choice(list("abc"), n)) for n in rng.integers(5, 120, 96))]
    sums = []
    votes = 3 if unit == "user" else 1
    for rows in (np.arange(49), np.arange(votes, 49), np.arange(votes)):
        items = [Exchange("", texts[2 * row + side]) for row in rows for side in (0, 1)]
        at = 2 * np.arange(len(rows))
        splits = {"train": Preferences(items, at, at + 1, list(map(str, rows)))}
        problem = TextProblem(load_config("reward_lora", config), splits, torch.device("cpu"), None)
        sums.append(fast_sum(problem.build(0)[1], rows // votes, 0.01))
    everyone, others, own = sums
    return (everyone - others - own).norm() / 0.01


@pytest.mark.parametrize("unit", OWNERS)
def test_the_bound_holds_for_a_backbone_that_reads_its_padding(reads_padding, unit, monkeypatch):
    assert effect_on_the_others(reads_padding, unit) <= ROUNDING
    # Then each pass is padded to its longest text.
    unsorted = property(lambda _: None, lambda *_: None)
    monkeypatch.setattr(NetworkComparisons, "padded_lengths", unsorted)
    assert effect_on_the_others(reads_padding, unit) > 0.1


def movements_among_millions():
    """Of each sum, as a multiple of its bound, when one of three million pairs is taken out."""
    rows, sums = 3 + 3 * torch.rand(3_000_001, 2, generator=torch.Generator().manual_seed(0)), []
    for own in (rows, rows[1:]):
        count, head = len(own), feature_scorer(2, [], 0).head
        linear, labels = LinearComparisons(head, own), true_labels(count)
        pairs = PrivacyUnits(np.arange(count), np.arange(count), count)
        users = PrivacyUnits((pairs.owners + count % 2) // 2, pairs.rows, (count + 1) // 2)
        gradients = BoundedGradients(linear, labels, pairs, CLIP)
        by_pair, _ = gradients.by_margin(gradients.weights)
        on_two, bound = gradients.sum_on(np.arange(2), by_pair)
        dense = [linear.sum_of_clipped(pairs.rows, labels, each, CLIP) for each in (pairs, users)]
        largest = gradients.sum_on_all(by_pair)[:1]
        sums.append([*(each.numpy() / CLIP for each in dense), on_two / bound, largest / CLIP])
    return [np.linalg.norm(whole - rest) for whole, rest in zip(*sums, strict=True)]


def test_the_bounds_hold_at_millions_of_pairs(monkeypatch):
    assert max(movements_among_millions()) <= 1 + ROUNDING
    monkeypatch.setattr(torch.Tensor, "double", torch.Tensor.float)
    assert max(movements_among_millions()) > 1.01


def sparse_movements(seed, unit, scale):
    """Of the largest entry and of the norm on three, on adding a unit and on flipping it."""
    sums = []
    for responses, owners in neighbours(seed, unit, scale):
        gradients = BoundedGradients(
            on_features("linear", responses),
            true_labels(len(owners)),
            PrivacyUnits.from_keys(owners),
            CLIP,
        )
        by_pair, _ = gradients.by_margin(gradients.weights)
        on_three, bound = gradients.sum_on(np.array([0, 1, 3]), by_pair)
        sums.append((gradients.sum_on_all(by_pair) / CLIP, on_three / bound))
    without, added, flipped = sums
    return [
        size
        for other in (without, flipped)
        for size in (np.abs(added[0] - other[0]).max(), np.linalg.norm(added[1] - other[1]))
    ]


@given(**cases)
def test_a_unit_or_a_label_moves_the_sparse_sums_by_their_bounds(seed, unit, scale):
    assert max(sparse_movements(seed, unit, scale)) <= 1 + ROUNDING


def test_votes_that_each_counted_in_full_would_be_noticed(monkeypatch):
    monkeypatch.setattr(
        PrivacyUnits, "shares", property(lambda self: np.ones(len(self.owners), "float32"))
    )
    assert max(max(sparse_movements(seed, "user", 100)) for seed in range(5)) > 2


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_unit_that_is_not_finite_counts_as_zero(fault):
    total = clipped_sum(torch.tensor([[0.3, 0.4], [fault, 1.0]]), 1.0)
    assert total.tolist() == pytest.approx([0.3, 0.4])


def test_a_unit_whose_square_overflows_is_clipped():
    assert clipped_sum(torch.tensor([[1e30, 0.0]]), 1.0).tolist() == pytest.approx([1, 0])


def test_clipping_is_not_in_half_precision():
    row = torch.full((1, 999), 0.3, dtype=torch.bfloat16)
    assert clipped_sum(row, 1.0).norm() == pytest.approx(1, abs=1e-5)


def test_a_step_may_read_just_some_of_a_users_votes():
    units, rng = PrivacyUnits.from_keys(OWNERS["user"], most_sampled=2), np.random.default_rng(0)
    batches = np.array([units.sample(1, rng) for _ in range(1000)])
    assert (units.owners[batches] == [0, 0, 1, 2]).all()
    assert (units.shares[batches] == [0.5, 0.5, 1, 1]).all()
    chances = np.where(units.owners == 0, 0.4, 1)
    assert np.bincount(batches.ravel()) / 1000 == pytest.approx(chances, abs=0.05)


def test_users_are_sampled_whole_and_each_by_their_own_coin():
    units, rng = PrivacyUnits.from_keys(OWNERS["user"]), np.random.default_rng(0)
    drawn = np.array(
        [np.bincount(units.owners[units.sample(0.3, rng)], minlength=3) for _ in range(3000)]
    )
    assert set(drawn[:, 0]) == {0, 5}
    assert (drawn > 0).mean(0) == pytest.approx([0.3] * 3, abs=0.03)
    assert (drawn.sum(1) == 0).mean() == pytest.approx(0.7**3, abs=0.03)
