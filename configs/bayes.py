"""The keys of `method: bayes`, with their defaults and limits."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, FiniteFloat, PlainSerializer, model_validator

from trl_unlearn.configs.common import (
    AnyCase,
    CheckpointSection,
    Count,
    DataPath,
    Kwargs,
    Positive,
    RunConfig,
    Section,
    Seed,
    TableKeys,
    Whole,
    Widths,
    usual_eval_every,
)
from trl_unlearn.configs.reward import VoteColumnsSection, WinnersSection

MAX_WEIGHTS = 8192

Scale = Annotated[Positive, Field(ge=1e-12, le=1e12)]


def _from_text(points: object) -> object:
    return [each.split() for each in points.split(";")] if isinstance(points, str) else points


def _as_text(points: list[list[float]]) -> str:
    """Serialise points as one string: OmegaConf takes seconds over thousands of numbers."""
    return "; ".join(" ".join(map(repr, each)) for each in points)


Points = Annotated[
    list[list[FiniteFloat]],
    Field(min_length=1, max_length=MAX_WEIGHTS),
    BeforeValidator(_from_text),
    PlainSerializer(_as_text),
]


class BayesGenerateSection(Section):
    """The synthetic data that is used without a file."""

    shape: Annotated[Literal["blobs", "moons", "wave"], AnyCase] = "blobs"
    """Two classes in the plane, as `blobs` or `moons`, or the height of a `wave` over it."""
    rows: Annotated[Count, Field(ge=2, le=10**7)] = 400
    """Training rows or votes to generate. As many are held out."""
    seed: Seed = 0
    """Seeds the generated rows."""


class BayesDataSection(TableKeys):
    path: DataPath | None = None
    """The table or, for `preference`, the votes. Null trains on generated data."""
    test_path: DataPath | None = None
    """Held-out rows, in the same form."""
    target: str = "target"
    """The column to predict."""
    user_column: str | None = "user_id"
    """The column of user ids. Null says that the files have no ids."""
    ignore: list[str] = []
    """Columns that are not features."""
    categories: list[str] = []
    """Numeric columns to treat as categories, such as postcodes."""
    standardise: bool | None = None
    """Centre and scale numbers. Null does, unless they go to a `network.module`."""
    scaling: Annotated[Literal["robust", "plain"], AnyCase] = "robust"
    """`robust` reads outliers as missing. `plain` keeps them, and leaves votes unscaled."""
    columns: VoteColumnsSection = VoteColumnsSection()
    winners: WinnersSection = WinnersSection()
    tool_calls: bool = True
    """Read the tool calls in the messages of votes. Runs from before this key did not."""
    generate: BayesGenerateSection = BayesGenerateSection()


class BayesModelSection(Section):
    kind: Annotated[Literal["linear", "gp"], AnyCase] = "linear"
    """`linear` in the features or in a frozen network's outputs, or a sparse `gp`."""
    task: Annotated[Literal["auto", "classification", "regression", "preference"], AnyCase] = "auto"
    """`auto` takes texts, two values, or up to ten whole numbers as classes."""
    posterior: Annotated[Literal["diagonal", "full", "flow"], AnyCase] = "full"
    """A `diagonal` or `full` Gaussian, or a normalising `flow`."""
    flow_layers: Annotated[Count, Field(le=64)] = 4
    """A flow's number of coupling layers."""
    prior_scale: Scale | None = 2.5
    """The standard deviation of a linear model's weights. Null is learned."""
    noise: Scale | None = None
    """In regression, the standard deviation of the target's noise. Null is learned."""
    sample: Annotated[Count, Field(ge=16)] = 4096
    """The most rows that scales, a kernel and `network.hidden` are learned from."""


class BayesKernelSection(Section):
    name: Annotated[Literal["rbf", "matern32", "matern52"], AnyCase] = "rbf"
    """The `gp`'s kernel."""
    variance: Scale | None = None
    """The kernel's variance. Null is learned."""
    lengthscale: Scale | Annotated[list[Scale], Field(min_length=1)] | None = None
    """The kernel's lengthscale, for all inputs or for each. Null learns one for each."""
    inducing: Annotated[Count, Field(le=MAX_WEIGHTS)] = 64
    """How many inducing points are learned."""
    points: Points | None = None
    """Fixed inducing points, in place of learned ones: `[[0, 1], [2, 3]]`, or `0 1; 2 3`."""


class BayesNetworkSection(Section):
    """A frozen feature network under the Bayesian layer."""

    hidden: Widths = []
    """Widths of tanh layers under the Bayesian one. They are learned first, and then frozen."""
    module: str | None = None
    """Your own frozen network under the Bayesian layer, as `module:Class`."""
    kwargs: Kwargs = {}
    """Arguments for that class, after `input_shape` and `outputs`."""
    outputs: Annotated[Count, Field(le=MAX_WEIGHTS)] = 64
    """What that class gets as `outputs`."""


class BayesRewardSection(Section):
    """The text encoder of a Bayesian reward model."""

    backbone: str | None = None
    """For votes on texts, a frozen Hugging Face model's name or folder."""
    max_length: Annotated[Count, Field(ge=8, le=2**20)] = 256
    """Tokens that are read of a text, or the backbone's limit if that is lower."""


class BayesUnlearningSection(Section):
    keep_rows: bool = True
    """Keep a copy of the rows in `private/`. Without it, `forget` needs `--rows`."""
    relearn: bool = True
    """Have `forget` learn scales, a kernel and `network.hidden` again, from the rows kept."""


class BayesEvalSection(Section):
    every: Whole | None = None
    """Steps between two evaluations. Null is 1, or a twentieth of a flow's run; 0 is off."""


class BayesLogSection(Section):
    every: Count = 1
    """Steps between two points of a curve."""


class BayesConfig(RunConfig):
    """A Bayesian model, fitted by variational inference."""

    stops_early = True
    derived_keys = ("eval.every",)
    later_keys: ClassVar[dict[str, Any]] = {"data.scaling": "plain", "data.tool_calls": False}

    method: Annotated[Literal["bayes"], AnyCase] = "bayes"
    steps: Annotated[Count, Field(le=10**6)] | None = None
    """The most updates: a Gaussian stops once it has converged. Null is 400."""
    lr: Positive = 0.01
    """A flow's first learning rate."""
    batch_size: Count | None = None
    """Rows in a Gaussian's first updates and in a flow's. Null is all, or 2,048 for a flow."""
    data: BayesDataSection = BayesDataSection()
    model: BayesModelSection = BayesModelSection()
    kernel: BayesKernelSection = BayesKernelSection()
    network: BayesNetworkSection = BayesNetworkSection()
    reward: BayesRewardSection = BayesRewardSection()
    unlearning: BayesUnlearningSection = BayesUnlearningSection()
    eval: BayesEvalSection = BayesEvalSection()
    log: BayesLogSection = BayesLogSection()
    checkpoint: CheckpointSection = CheckpointSection()

    @property
    def updates(self) -> int:
        return self.steps or 400

    @property
    def new_run_defaults(self) -> dict[str, int]:
        """Evaluate a Gaussian at every step, since it converges within a few dozen."""
        is_flow = self.model.posterior == "flow"
        return {"eval.every": usual_eval_every(self.updates) if is_flow else 1}

    @property
    def has_votes(self) -> bool:
        return self.model.task == "preference"

    @property
    def can_standardise(self) -> bool:
        """Whether inputs may be scaled. A backbone's and generated votes' have no user's units."""
        has_features = self.data.path is not None and self.reward.backbone is None
        return not self.has_votes or (has_features and self.data.scaling == "robust")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        data, network = self.data, self.network
        if self.device == "mps":
            raise ValueError("device: Bayesian models need float64, which mps lacks")
        if self.model.kind == "gp" and (self.has_votes or network.hidden or network.module):
            raise ValueError("votes and frozen networks need model.kind=linear")
        if self.model.kind == "linear" and self.kernel != BayesKernelSection():
            raise ValueError("the kernel keys need model.kind=gp")
        if network.hidden and network.module:
            raise ValueError("network.hidden and network.module are both set: choose one")
        if self.reward.backbone and not self.has_votes:
            raise ValueError("reward.backbone needs model.task=preference")
        if self.has_votes and (data.ignore or data.categories):
            raise ValueError("data.ignore and data.categories are not for votes")
        if not self.has_votes and (data.columns.named or any(data.winners.named.values())):
            raise ValueError("data.columns and data.winners need model.task=preference")
        if data.standardise and not self.can_standardise:
            raise ValueError(
                "for votes, data.standardise needs features in data.path, and data.scaling=robust"
            )
        if data.test_path and not data.path:
            raise ValueError("data.test_path needs data.path")
        return self
