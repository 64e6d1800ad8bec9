"""What each TensorBoard tag means. `make docs` copies the table into the reference."""

import re
from collections.abc import Mapping

TAGS = {
    "eval/return": "The mean return of greedy episodes, from the same reset seeds each time",
    "eval/episode_length": "The mean length of greedy episodes",
    "eval/best_return": "With `eval.keep_best`, the return of the saved weights. It was "
    "selected, so it is optimistic: the `eval` command is not",
    "eval/simulated_return": "An aligned agent's mean greedy return in its aligned simulator, if "
    "that can be steered",
    "eval/best_simulated_return": "With `eval.keep_best`, the saved weights' simulated return",
    "eval/optimality": "Where the task's model is known, the greedy policy's exact value: 0 is "
    "random and 1 optimal",
    "eval/value_and_policy": "On the grid, a picture of learned and optimal values and moves, "
    "through the middle of any axes past two",
    "eval/value": "Where the task's model is known, a noisy learner's exact expected return",
    "eval/value_share": "A noisy learner's exact expected return over the optimal one",
    "eval/estimated_return": "A logged agent's return, estimated from held-out people. A point is "
    "missing where their episodes cannot support one",
    "eval/estimated_return_low": "The lower end of the estimated return's 95% interval",
    "eval/estimated_return_high": "The upper end of the estimated return's 95% interval",
    "eval/logged_return": "The held-out episodes' own mean return: a level to beat",
    "eval/fitted_q": "The agent's return by fitted Q evaluation",
    "eval/importance_sampling": "The agent's return by weighted importance sampling",
    "eval/doubly_robust": "The agent's return by the doubly robust estimate",
    "eval/overlap": "The share of the agent's steps that the held-out log has something like",
    "eval/effective_people": "The held-out people that importance weights leave in effect",
    "eval/agreement": "The share of the held-out actions that the agent would take too",
    "eval/accuracy": "The share of held-out pairs ranked as the vote was, or of held-out rows put "
    "in their class. With noise for each `user`, it is the mean of each person's share",
    "eval/accuracy_noise": "The standard deviation of the noise that keeps `eval/accuracy` private",
    "eval/rmse": "A Bayesian regression's root mean square error on held-out rows",
    "eval/loss": "The mean negated log probability of held-out votes or rows",
    "eval/like_length_accuracy": "The accuracy on held-out pairs whose replies are within a fifth "
    "of each other's length",
    "eval/calibration_error": "The mean gap between a reward model's confidence in a vote and its "
    "accuracy, over ten bins",
    "eval/longer_wins": "The accuracy of choosing the reply with more characters: a level to beat",
    "eval/predictions": "With two inputs, a picture of a Bayesian model's predictions. It is under "
    "`private/events` if the model holds people's rows",
    "eval/query_rate": "The share of an evaluation episode's steps on which the mentor was asked",
    "eval/catastrophes": "With a mentor, the catastrophes in an evaluation episode",
    "train/return": "The mean return of training episodes, exploration included",
    "train/episode_length": "The mean length of training episodes",
    "train/source_return": "The mean return of episodes in the source, in its own rewards",
    "train/source_episode_length": "The mean length of episodes in the source",
    "train/exploration": "The chance of a random action",
    "train/loss": "The loss on TD errors, a mentored network's cross-entropy, or the mean negated "
    "log probability under a Bayesian model or a reward model that is not private",
    "train/imitation_loss": "A clone's cross-entropy or, for continuous actions, its mean squared "
    "error in standard deviations",
    "train/base_loss": "The loss of RWT's first stage, which learns from the source",
    "train/correction_loss": "The loss of RWT's second stage, which learns how the target differs",
    "train/correction_size": "The root mean square of RWT's correction on target states",
    "train/q_value": "The mean value of the sampled actions, or of those that SAC's actor draws",
    "train/temperature": "The weight of the entropy in SAC's objective, in typical rewards",
    "train/entropy": "The entropy of SAC's actor, with each entry of an action scaled to [-1, 1]",
    "train/gradient_norm": "The gradient's norm before clipping",
    "train/bonus": "A table's or kernel's mean exploration bonus on target steps",
    "train/regret": "Where the task's model is known, the exact regret of all episodes so far. A "
    "table's or kernel's is for the actions that it took",
    "train/regret_share": "A noisy learner's regret over the optimal total",
    "train/accuracy": "A Bayesian model's accuracy on up to 2,048 training rows",
    "train/rmse": "A Bayesian regression's root mean square error on up to 2,048 training rows",
    "train/elbo": "A Bayesian model's evidence lower bound, which the fit raises",
    "pretrain/return": "The mean return of episodes in the source, at each step of pretraining",
    "pretrain/episode_length": "The mean length of episodes in the source, in pretraining",
    "pretrain/loss": "The loss in pretraining",
    "pretrain/q_value": "The mean value of the sampled actions in pretraining",
    "pretrain/embedded": "The share of the tokens that a frozen backbone has embedded",
    "pretrain/texts": "The distinct texts embedded so far, for a reward model that is not private",
    "transfer/weight": "An expert's share of Q",
    "transfer/held_out_error": "An expert's root mean square error on new target steps",
    "transfer/effective_sample_size": "The share of a source's rows that its density ratio leaves "
    "in effect: 1 at best",
    "transfer/mean_ratio": "The mean of a source's density ratio, which should be 1",
    "transfer/overlap": "The share of the target's steps that are like a source's: 1 at best",
    "transfer/misfit": "The share of a real step that the aligned source still gets wrong, in its "
    "worst input, its reward or its endings",
    "transfer/share": "The share of a batch that comes from an aligned source",
    "gap_before": "The usual distance of a real step's input, or reward, from the source's, in its "
    "own units",
    "gap_after": "The usual distance of a held-out real step's input, or reward, from the "
    "aligned source's, before any rounding",
    "gap_moved": "The root mean square by which an aligned run moves an input",
    "mentor/queries": "The questions to the mentor so far",
    "mentor/query_rate": "The share of steps with a question, over the last tenth of those so far",
    "mentor/regret": "With `mentor.regret`, the mentor's own total reward less the agent's",
    "mentor/reward_share": "With `mentor.regret`, the agent's total reward over the mentor's",
    "mentor/map": "A picture of where the agent asked, ten times in a run. It is under "
    "`private/events`",
    "safety/catastrophes": "The catastrophes that the environment has reported so far",
    "privacy/epsilon": "The privacy that has been spent so far",
    "privacy/epsilon_of_all_seeds": "Under `mean`, the sum of the seeds' epsilons, which is what "
    "their mean has spent",
    "forget/retrain_share": "The share of an aligned run's people whose deletion would train it "
    "again, to first order",
    "forget/elbo": "The evidence lower bound at each step of the last deletion's repair",
    "audit/predictions": "With two inputs, a picture of the full, unlearned and retrained models",
    "time/steps_per_second": "Over all seeds, since this process began to train, with evaluations "
    "and checkpoints counted in. A Bayesian run or a private reward run has none",
    "config": "The config, as text",
}


def describe(tag: str, tags: Mapping[str, str] = TAGS) -> str:
    """Return a tag's description in Markdown, or "" for a tag that is not in `tags`."""
    if tag in tags:
        return f"{tags[tag]}."
    if (family := tag.partition("/")[0]) in tags:
        return f"{tags[family]}."
    match = re.fullmatch(r"(.+)/(?:source_(\d+)|target_only)", tag)
    if not match or match[1] not in tags:
        return ""
    whose = f"source {match[2]}" if match[2] else "the expert that learns from the target alone"
    return f"{tags[match[1]]}. This is for {whose}."
