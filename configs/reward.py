"""The keys of `method: reward` and `method: dpo`, with their defaults and limits."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from trl_unlearn.configs.common import (
    AnyCase,
    CheckpointSection,
    Count,
    DataPath,
    Kwargs,
    Positive,
    Real,
    RunConfig,
    Section,
    Seed,
    StepFeatures,
    TableKeys,
    Whole,
    Widths,
    usual_eval_every,
)

ADAM_RATES = {"features": 2e-2, "head": 1e-2, "lora": 5e-3, "full": 1e-4}
POLICY_RATES = {"lora": 1e-3, "full": 1e-5}
# Noise fills most of each of Adam's steps under DP-SGD, so a policy needs this many times the rate.
UNDER_NOISE = 10


class RewardGenerateSection(Section):
    """The synthetic votes that are used without a file."""

    pairs: Annotated[Count, Field(le=10**7)] = 20_000
    """Training pairs to generate. A quarter as many are held out."""
    users: Annotated[Count, Field(le=10**7)] = 2_000
    """The number of labellers that the pairs are split among."""
    features: Annotated[Count, Field(le=10**6)] = 200
    """Features of a response. Not used for texts, or with `env`."""
    nonzero: Count = 10
    """Features that the true reward depends on."""
    seed: Seed = 0
    """Seeds the true reward and the pairs."""
    env: str | None = None
    """As `env.id`. People then vote between segments of random play there, by its rewards."""
    env_kwargs: Kwargs = {}
    """Passed to that environment."""
    env_features: StepFeatures = "next_observation"
    """What the model reads of a step, as an agent's `reward.features`. A segment is their sum."""
    segment: Annotated[Count, Field(le=10_000)] = 4
    """Steps in a segment, unless its episode ends."""


def _listed(given: object) -> object:
    return given if isinstance(given, list) else [given]


Marks = Annotated[list[str | bool | int | FiniteFloat], BeforeValidator(_listed)]


class VoteColumnsSection(Section):
    """A preference file's own names for its columns. Null is the key's own name."""

    prompt: str | None = None
    """The prompt that both responses answer."""
    chosen: str | None = None
    """The preferred response."""
    rejected: str | None = None
    """The other response."""
    response_a: str | None = None
    """The first response, in a file with a winner."""
    response_b: str | None = None
    """The second response."""
    winner: str | None = None
    """Which of those two won."""

    @property
    def named(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        keys, names = self.named.keys(), [name.casefold() for name in self.named.values()]
        if keys & {"chosen", "rejected"} and keys & {"response_a", "response_b"}:
            raise ValueError("name chosen and rejected, or response_a and response_b, not both")
        if len(set(names)) < len(names):
            raise ValueError("two keys name the same column")
        return self


class WinnersSection(Section):
    """What the winner column's own values mean. Each key takes a value or a list of them."""

    a: Marks = []
    """Values that say that `response_a` won."""
    b: Marks = []
    """Values that say that `response_b` won."""
    tie: Marks = []
    """Values that say that neither won."""

    @property
    def named(self) -> dict[str, list[Any]]:
        return self.model_dump()


class RewardDataSection(TableKeys):
    path: DataPath | None = None
    """The preference file. Null trains on generated data."""
    test_path: DataPath | None = None
    """Held-out preferences. A file without them is trained on but not evaluated."""
    test_is_public: bool = False
    """The held-out votes need no protection, so a private run's metrics are exact and free."""
    user_column: str | None = "user_id"
    """The column, or NPZ array, that says who gave each vote. Null says that the file has none."""
    columns: VoteColumnsSection = VoteColumnsSection()
    winners: WinnersSection = WinnersSection()
    exact_spelling: bool = False
    """Ids such as `aB3` and `Ab3` are different people. Without it, `user` privacy refuses them."""
    scaling: Annotated[Literal["robust", "plain"], AnyCase] = "robust"
    """`robust` scales features and reads outliers as missing. `plain` takes them as they are."""
    generate: RewardGenerateSection = RewardGenerateSection()


class RewardNetworkSection(Section):
    hidden: Widths = []
    """Widths of the ReLU layers on features. With none the reward is linear."""


class RewardModelSection(Section):
    backbone: str | None = None
    """A Hugging Face model's name or folder, for texts. Null is for features."""
    tune: Annotated[Literal["head", "lora", "full"], AnyCase] = "head"
    """Train a text model's linear `head`, that and `lora` adapters, or all of it (`full`)."""
    depth: Annotated[Positive, Field(le=1)] = 1.0
    """The share of its layers that a BERT-like encoder keeps, unless it has a one-label head."""
    dtype: Annotated[Literal["float32", "bfloat16"], AnyCase] = "float32"
    """What the backbone is held and computes in. Trained weights and clipping are float32."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass: less memory, and about a third more time."""
    lora_rank: Annotated[Count, Field(le=1024)] = 4
    """The rank of the adapters, which go on every linear layer."""
    max_length: Annotated[Count, Field(ge=8, le=2**20)] = 256
    """Tokens that are read of a text, or the backbone's limit if that is lower."""
    length_feature: bool = False
    """Give a text model's head the log of the token count too. Its export needs this package."""
    micro_batch: Count = 8
    """Pairs in one training pass of a text model. It sets the memory used, and not the result."""
    weight_decay: Real = 0.0
    """An L2 penalty on the last layer's weights. The sparse estimators have none."""
    sparsity: Count | None = None
    """How many weights of a linear reward may be non-zero. Null is all."""
    estimator: Annotated[Literal["auto", "paper"], AnyCase] = "auto"
    """The private estimator: `auto` is the best that we found, and `paper` the published one."""
    radius: Positive = 10.0
    """The paper's sparse estimators keep the weights' norm under this."""


class PrivacySection(Section):
    """The differential privacy budget, and the unit that it protects."""

    epsilon: Annotated[Positive, Field(ge=0.01, le=1000)] | None = 2.0
    """The budget of the whole run, from 0.01 to 1,000. Null is not private."""
    delta: Annotated[Real, Field(lt=1)] | None = None
    """Null is 1e-7. Keep it below one over the number of units. `label` also takes 0."""
    lifetime_epsilon: Positive | None = None
    """The most that all fits may spend together, as deletions retrain. Null is 5 times epsilon."""
    unit: Annotated[Literal["auto", "pair", "label", "user"], AnyCase] = "auto"
    """Protect a `user`'s votes, a `pair`, or its `label`. `auto` is `user` if the file has ids."""
    votes_per_user: Count | None = None
    """The most of a user's votes that a step of DP-SGD reads, drawn afresh. Null is all."""
    clip: Positive = 1.0
    """The bound on a unit's gradient: its norm or, with `reward.sparsity`, each entry."""


class RewardEvalSection(Section):
    every: Whole | None = None
    """Steps between two evaluations. Null is a twentieth of the run, and 0 is off."""


class RewardLogSection(Section):
    every: Count | None = None
    """Steps between two points of a curve. Null is a twentieth of the run."""


class RewardConfig(RunConfig):
    """A Bradley-Terry reward model, by default trained privately."""

    derived_keys = ("eval.every", "log.every")
    later_keys: ClassVar[dict[str, Any]] = {"data.scaling": "plain"}

    method: Annotated[Literal["reward"], AnyCase] = "reward"
    steps: Annotated[Count, Field(le=10**6)] | None = None
    """Gradient steps. Null is 100; with `reward.sparsity` 60, or 5 for the paper's sample-DP."""
    lr: Positive | None = None
    """The first step's learning rate. Null takes one that suits the model and the estimator."""
    batch_size: Count | None = None
    """The expected number of units in an update. Null is all, which `reward.sparsity` needs."""
    data: RewardDataSection = RewardDataSection()
    network: RewardNetworkSection = RewardNetworkSection()
    reward: RewardModelSection = RewardModelSection()
    privacy: PrivacySection = PrivacySection()
    eval: RewardEvalSection = RewardEvalSection()
    log: RewardLogSection = RewardLogSection()
    checkpoint: CheckpointSection = CheckpointSection()

    @property
    def is_linear(self) -> bool:
        return self.reward.tune == "head" and not self.network.hidden

    @property
    def refits_cheaply(self) -> bool:
        """Whether a deletion fits the model again unasked: that takes seconds, and no budget."""
        return self.is_linear and self.privacy.epsilon is None

    @property
    def scales_features(self) -> bool:
        """Whether a scaling is fitted. Generated features that differ by ±1 need none."""
        data, has_features = self.data, self.reward.backbone is None
        return has_features and data.scaling == "robust" and bool(data.path or data.generate.env)

    @property
    def mechanism(self) -> str:
        privacy, is_paper = self.privacy, self.reward.estimator == "paper"
        if privacy.epsilon is None:
            return "none"
        is_dense = self.reward.sparsity is None
        if privacy.unit == "label" and (is_dense or is_paper or privacy.delta == 0):
            return "randomised_response"
        if is_dense:
            return "dp_sgd"
        return "disjoint_batches" if is_paper else "pursuit"

    @property
    def updates(self) -> int:
        if self.steps:
            return self.steps
        if self.mechanism == "disjoint_batches":
            return 5  # It splits the data among its steps, so it must take few.
        return 60 if self.reward.sparsity else 100

    @property
    def new_run_defaults(self) -> dict[str, int]:
        return dict.fromkeys(self.derived_keys, usual_eval_every(self.updates))

    @property
    def first_lr(self) -> float:
        reward = self.reward
        if self.lr:
            return self.lr
        if reward.sparsity:
            return 1.0 if reward.backbone else 4.0
        if reward.estimator == "paper":
            return 1.0 if self.is_linear else 0.1  # Plain descent, where the rest is Adam.
        return ADAM_RATES[reward.tune if reward.backbone else "features"]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        reward, privacy, generated = self.reward, self.privacy, self.data.generate
        if reward.backbone is None and reward.tune != "head":
            raise ValueError(f"reward.tune={reward.tune} needs reward.backbone")
        if reward.backbone is None and reward.length_feature:
            raise ValueError("reward.length_feature needs reward.backbone")
        if reward.backbone is not None and self.network.hidden:
            raise ValueError("network.hidden is for features: a text model's head is linear")
        if reward.sparsity and not self.is_linear:
            raise ValueError("only a linear reward can be sparse: set reward.sparsity=null")
        if reward.sparsity and self.batch_size:
            raise ValueError("the sparse estimators choose their own batches: set batch_size=null")
        if privacy.delta == 0 and self.mechanism not in ("none", "randomised_response"):
            raise ValueError("privacy.delta may be 0 only with privacy.unit=label")
        data = self.data
        if privacy.unit == "user" and privacy.epsilon and data.path and data.user_column is None:
            raise ValueError("privacy.unit=user needs ids, and data.user_column=null has none")
        if generated.env and not self.data.path and (reward.backbone or self.network.hidden):
            raise ValueError("data.generate.env sums the features of steps, for a linear reward")
        if generated.nonzero > generated.features:
            raise ValueError("data.generate.nonzero is more than data.generate.features")
        return self


class DpoSection(Section):
    beta: Positive = 0.1
    """How tightly the model is held to its backbone: the weight of the KL divergence."""


class DpoModelSection(RewardModelSection):
    backbone: str = "distilbert/distilgpt2"
    """A causal language model's name or folder."""
    tune: Annotated[Literal["lora", "full"], AnyCase] = "lora"
    """Train `lora` adapters, or every weight (`full`)."""


class DpoConfig(RewardConfig):
    """A language model that is tuned on votes by DPO, by default privately."""

    method: Annotated[Literal["dpo"], AnyCase] = "dpo"  # type: ignore[assignment]
    reward: DpoModelSection = DpoModelSection()
    dpo: DpoSection = DpoSection()

    @property
    def first_lr(self) -> float:
        if self.lr or self.reward.estimator == "paper":
            return super().first_lr
        return POLICY_RATES[self.reward.tune] * (UNDER_NOISE if self.mechanism == "dp_sgd" else 1)

    @model_validator(mode="after")
    def _has_no_head(self) -> Self:
        usual = DpoModelSection()
        for key in ("depth", "length_feature", "weight_decay"):
            if getattr(self.reward, key) != getattr(usual, key):
                raise ValueError(f"reward.{key} is for a reward model's head, and DPO has none")
        return self
