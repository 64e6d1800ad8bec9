"""Times one library's DQN on CartPole, in a process of its own.

Each library's function does its imports and set-up, and returns the work to time: a function that
trains, and returns its number of steps.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time

MODULES = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx", "RLtools": "rltools"}


def installed(libraries):
    """Return the libraries that are installed, and print which are not."""
    found = []
    for library in libraries:
        if library in MODULES and importlib.util.find_spec(MODULES[library]) is None:
            print(f"{library} is skipped: it is not installed. The `benchmarks` extra has it.\n")
        else:
            found.append(library)
    return found


def hold_to_cores(count):
    """Keep this process to `count` cores, where the system can. Call it before the imports.

    XLA has no setting for its number of threads, and takes one for each core that it may use.
    """
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(count)
    os.environ["JAX_PLATFORMS"] = "cpu"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-count:])
    else:
        print("This system cannot pin a process, so SBX may use more cores.", file=sys.stderr)


def bare_run(steps, seeds, threads):
    """Return our settings for a run that trains and logs, and does not evaluate."""
    never = {"every": 0, "keep_best": False}
    return {"steps": steps, "seeds": seeds, "threads": threads, "device": "cpu", "eval": never}


def settings_of(width):
    """Return the config that is raced: the Zoo's at a width, or with None the general one."""
    return ["dqn"] if width is None else ["dqn_cartpole", {"network.hidden": [width, width]}]


def ours(width, seeds, steps, folder, *overrides):
    """Set up trl_unlearn. Its building, checkpoints and summaries are timed, inside `train`."""
    import torch

    import trl_unlearn.methods.off_policy.dqn  # These load lazily, and would otherwise be timed.
    import trl_unlearn.methods.off_policy.method  # noqa: F401
    from trl_unlearn import train

    settings = bare_run(steps, seeds, torch.get_num_threads())
    if "device=cuda" in overrides:
        torch.ones(8, 8, device="cuda").matrix_power(2).cpu()  # Loading CUDA is start-up.
    layers = *settings_of(width), settings, *overrides
    return lambda: train(*layers, out=folder) and steps * len(seeds)


def stable_baselines(width, seeds, steps, folder):
    import peer

    from trl_unlearn.configs.loading import load_config

    settings = peer.as_settings(load_config(*settings_of(width)))
    model = peer.build("CartPole-v1", seeds[0], folder, **settings)
    return lambda: model.learn(steps).num_timesteps


def flushing_stable_baselines(*given):
    """Set up Stable-Baselines3 with denormal floats flushed to zero, as its users can."""
    import torch

    assert torch.set_flush_denormal(True)
    return stable_baselines(*given)


def sbx(width, seeds, steps, folder):
    """Set up SBX, and compile it on a few update phases that are then undone.

    It does not clip gradients, and so does a little less.
    """
    import jax
    import peer
    from sbx import DQN

    from trl_unlearn.configs.loading import load_config

    settings = peer.as_settings(load_config(*settings_of(width)))
    if "activation_fn" in (layers := settings["policy_kwargs"]):
        layers["activation_fn"] = lambda hidden: jax.nn.relu(jax.nn.standardize(hidden))
    model = DQN("MlpPolicy", "CartPole-v1", tensorboard_log=folder, seed=seeds[0], **settings)
    # A second model would compile afresh, since its functions are other objects.
    untrained = model.policy.qf_state
    model.learn(settings["learning_starts"] + 3 * settings["train_freq"])
    model.policy.qf_state = untrained
    model.replay_buffer.reset()
    return lambda: model.learn(steps).num_timesteps


def torchrl(width, seeds, steps, folder):
    """Set up DQN from TorchRL's own collector, buffer and loss, with nothing compiled."""
    import torch
    from peer import ZOO
    from tensordict.nn import TensorDictSequential
    from torch.utils.tensorboard import SummaryWriter
    from torchrl.collectors import Collector
    from torchrl.data import LazyTensorStorage, ReplayBuffer
    from torchrl.envs import GymEnv
    from torchrl.modules import MLP, EGreedyModule, QValueActor
    from torchrl.objectives import DQNLoss, HardUpdate

    zoo, env = ZOO["CartPole-v1"], GymEnv("CartPole-v1", categorical_action_encoding=True)
    torch.manual_seed(env.set_seed(*seeds))
    network = MLP(4, 2, num_cells=[width, width], activation_class=torch.nn.ReLU)
    actor = QValueActor(network, spec=env.action_spec)
    falls_for = int(zoo["exploration_fraction"] * steps)
    exploring = EGreedyModule(env.action_spec, 1.0, zoo["exploration_final_eps"], falls_for)
    collector = Collector(
        env,
        TensorDictSequential(actor, exploring),
        frames_per_batch=zoo["train_freq"],
        total_frames=steps - steps % zoo["train_freq"],
        auto_register_policy_transforms=False,
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(zoo["buffer_size"]))
    loss = DQNLoss(actor, loss_function="smooth_l1", action_space="categorical")
    loss.make_value_estimator(gamma=0.99)
    target = HardUpdate(loss, value_network_update_interval=1)
    optimiser = torch.optim.Adam(loss.parameters(), zoo["learning_rate"])
    writer = SummaryWriter(folder)

    def work():
        done = 0
        for records in collector:
            buffer.extend(records)
            exploring.step(len(records))
            done += len(records)
            if done > zoo["learning_starts"]:
                target.step()  # The Zoo's target period is shorter than its train_freq.
                for _ in range(zoo["gradient_steps"]):
                    optimiser.zero_grad()
                    (last := loss(buffer.sample(zoo["batch_size"]))["loss"]).backward()
                    torch.nn.utils.clip_grad_norm_(loss.parameters(), 10)
                    optimiser.step()
                writer.add_scalar("train/loss", last.item(), done)
                writer.add_scalar("train/episodes", records["next", "done"].sum().item(), done)
        writer.close()
        return done

    return work


LIBRARIES = {
    "trl_unlearn": ours,
    "Stable-Baselines3": stable_baselines,
    "Stable-Baselines3, flushing": flushing_stable_baselines,
    "SBX": sbx,
    "TorchRL": torchrl,
}


def race(library, width, seeds, steps, threads=1, *overrides):
    """Time a run. Return `speed` in steps a second over all seeds, `seconds` and `start_up`."""
    order = json.dumps([time.time(), library, threads, width, seeds, steps, overrides])
    printed = subprocess.check_output([sys.executable, __file__, order], text=True)
    return json.loads(printed.splitlines()[-1])


def main(launched, library, threads, width, seeds, steps, overrides):
    if "device=cuda" not in overrides:
        hold_to_cores(threads)
    import torch

    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder:
        work = LIBRARIES[library](width, seeds, steps, folder, *overrides)
        start_up, start = time.time() - launched, time.perf_counter()
        done = work()
        seconds = time.perf_counter() - start
    print(json.dumps({"speed": done / seconds, "seconds": seconds, "start_up": start_up}))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
