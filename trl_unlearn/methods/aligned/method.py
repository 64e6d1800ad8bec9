"""`method: aligned`, as the commands see it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trl_unlearn.configs.aligned import AlignedConfig
from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.data.log_schema import COLUMNS
from trl_unlearn.exporting.cards import BY_ERASING, ModelDescription
from trl_unlearn.exporting.facts import data_source
from trl_unlearn.methods import privacy_audit
from trl_unlearn.methods.aligned import audit
from trl_unlearn.methods.aligned.building import build_aligned
from trl_unlearn.methods.aligned.calibration import gap_file
from trl_unlearn.methods.aligned.private_audit import audit_privacy
from trl_unlearn.methods.aligned.unlearn import AlignedRevision
from trl_unlearn.methods.base import (
    Addition,
    AuditOptions,
    Context,
    Finding,
    InputCopy,
    Revised,
    Revision,
    StoredRun,
)
from trl_unlearn.methods.off_policy.algorithms import algorithm_of, policy_in
from trl_unlearn.methods.rl.batches import listing, with_addition
from trl_unlearn.methods.rl.card import describe_agent
from trl_unlearn.methods.rl.dataset import stored_log
from trl_unlearn.methods.rl.from_log import FromLogMethod
from trl_unlearn.methods.rl.named_export import describe_named
from trl_unlearn.store.run_configs import read_config
from trl_unlearn.training.runner import Setup

BY_THE_GAP = "exactly, by fitting the gap again without them, and training again if that changes"


class AlignedMethod(FromLogMethod):
    """An agent that trains in a simulator, whose steps are moved by their gap from a log."""

    policy = staticmethod(policy_in)

    def build(self, context: Context[AlignedConfig]) -> Setup:
        return build_aligned(context)

    def revision(self, context: Context[AlignedConfig]) -> Revision:
        return AlignedRevision(context)

    def erase_rows(self, run: StoredRun[AlignedConfig], to: InputCopy, job: State) -> State:
        self.copy_inputs(run, to)
        to.folder.inputs.mkdir(exist_ok=True)
        save_state(gap_file(to.folder), load_state(gap_file(run.folder)))
        return job

    def add(
        self, run: StoredRun[AlignedConfig], batch: Addition, cleanup: ExitStack
    ) -> tuple[RunConfig, list[Revised]]:
        config = run.config
        if config.privacy.epsilon is not None:
            raise UserError(
                "more rows would spend a private run's epsilon again: train a new run on all of "
                "them, and count both"
            )
        if batch.steps is not None:
            raise UserError("an aligned run is not trained further, but again: leave out steps")
        longer = read_config(run.folder, listing(config, batch, len(config.data.added) + 1))
        assert isinstance(longer, AlignedConfig)
        revisions = list(map(AlignedRevision, run.contexts(cleanup, batch.device)))
        task = revisions[0].task
        log = with_addition(longer, task.kept_log, batch, task.codecs, run.user_filter)
        return longer, [each.grown(log) for each in revisions]

    def audit(self, run: StoredRun[AlignedConfig], options: AuditOptions) -> tuple[State, Finding]:
        options.require_no_data()
        run.user_objects.require_named_in(run.config)
        is_private = run.config.privacy.epsilon is not None
        return audit_privacy(run, options) if is_private else audit.audit_exactness(run)

    def audit_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        return privacy_audit.audit_report(result) if "epsilon" in result else audit.report(result)

    def learned_from(self, run: StoredRun[AlignedConfig]) -> Collection[str]:
        folder = run.seeds()[0].folder
        log = stored_log(run.config, folder) if folder.log.exists() else None
        return log.users if log and log.is_named else ()

    def describe(self, config: AlignedConfig, model: State) -> ModelDescription:
        about = describe_agent(f"Aligned {algorithm_of(model).title} agent", config, model)
        logged = data_source("how those differ from logged episodes", config.data.path)
        return replace(
            describe_named(about, model) if COLUMNS in model else about,
            sources=["episodes in a simulator", logged],
            summaries=[],  # Its scales are the simulator's.
            forgets=BY_THE_GAP if config.privacy.epsilon is None else BY_ERASING,
        )
