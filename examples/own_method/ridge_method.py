"""A method from another package: ridge regression by gradient descent, on people's rows."""

import torch

from trl_unlearn import extend


class RidgeConfig(extend.RunConfig):
    steps: extend.Count = 200
    penalty: extend.Real = 0.01
    data: extend.TableSection = extend.TableSection()


class RidgeJob(extend.Job):
    """Trains one member for each seed. A member's result depends on its own seed alone."""

    def __init__(self, config, seeds, rows):
        self.step, self.rows, self.penalty = 0, rows, config.penalty
        self.mean, spread = rows.features.mean(0), rows.features.std(0, correction=0)
        self.scale = torch.where(spread > 0, spread, 1)
        self.inputs = (rows.features - self.mean) / self.scale
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        starts = (torch.randn(len(rows.columns), generator=each) for each in generators)
        self.weights = [each.to(self.mean.device) / 100 for each in starts]

    def errors(self, weights):
        return self.inputs @ weights + self.rows.target.mean() - self.rows.target

    def advance(self, limit):
        for weights in self.weights:
            gradient = self.errors(weights) @ self.inputs / len(self.inputs)
            weights -= (gradient + self.penalty * weights) / (len(weights) + self.penalty)
        self.step += 1

    def take_metrics(self):
        errors = map(self.errors, self.weights)
        return [extend.Metrics({"train/rmse": rmse(each)}) for each in errors]

    def model(self, member):
        weight = self.weights[member] / self.scale
        layer = {
            "weight": weight[None],
            "bias": (self.rows.target.mean() - weight @ self.mean)[None],
        }
        return {"step": self.step, "columns": self.rows.columns, "layer": layer}

    def member_state(self, member):
        return {"weights": self.weights[member]}

    def load_member_state(self, member, state):
        self.weights[member].copy_(state["weights"])


def rmse(errors):
    return errors.square().mean().sqrt().item()


class RidgeMethod(extend.TableMethod):
    config, tags = RidgeConfig, {"train/rmse": "The root mean square error on the training rows"}

    def build(self, context):
        rows, save_rows = self.training_rows(context)
        job = RidgeJob(context.config, context.seeds, rows)
        schedule = extend.Schedule(context.config.steps, log_every=10, eval_every=0)
        return extend.Setup(extend.starting(job, save_rows), schedule, "ridge")

    def load(self, run):
        model = run.model()
        layer = torch.nn.Linear(len(model["columns"]), 1, device=run.device)
        layer.load_state_dict(model["layer"])
        return layer.requires_grad_(False)

    def evaluate(self, run, options):
        _, features, target = self.rows_to_score(run, options.data)
        errors = {
            each.config.seed: self.load(each)(features)[:, 0] - target for each in run.seeds()
        }
        return extend.with_means(
            [{"seed": seed, "rmse": rmse(own)} for seed, own in errors.items()]
        )

    def export(self, run, model, target):
        width, meaning = len(model["columns"]), "The file's feature columns, in its order"
        inputs = [extend.Port("features", torch.float32, (width,), meaning)]
        outputs = [extend.Port("prediction", torch.float32, (1,), "The target")]
        example, call = (torch.zeros(2, width),), "prediction = model(features)"
        program = extend.Program("model", self.load(run), example, inputs, outputs, call)
        return target.write_program(program)

    def describe(self, config, model):
        limit = f"A row is {len(model['columns'])} finite numbers."
        return extend.ModelDescription("Ridge regression", ["the rows of a table"], [limit])

    def personal_parts(self, model):
        return []  # Its weights hold no one's row.
