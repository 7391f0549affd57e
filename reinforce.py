"""REINFORCE: the policy gradient in its plainest form. Start reading here.

Play some episodes, then make each action more likely in proportion to the return that came with it. By the
log-gradient trick this climbs the expected return J. It needs no model of the environment, and no Markov state.

    grad J = mean over episodes of  sum_t grad log pi(a_t|o_t) * G_t,    G_t = sum_k gamma^k * r_{t+k}

An action cannot change the rewards before it, so G_t, the reward-to-go, leaves them out: they would only add noise.

Williams (1992), Simple statistical gradient-following algorithms for connectionist reinforcement learning,
https://doi.org/10.1007/BF00992696

    python reinforce.py --env-id CartPole-v1
"""

import inspect
import json
import math
import random
import re
import signal
import sys
import time
import warnings
from argparse import ArgumentParser
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete, flatdim, flatten
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.optim import Adam, Optimizer
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    """Train an agent, save it, and evaluate it."""

    env_id: str = "CartPole-v1"  # any Gymnasium id, or module:Id for your own
    env_kwargs: str = "{}"  # JSON, passed to gym.make; max_episode_steps sets the time limit
    seed: int = 1  # of every random stream
    total_timesteps: int = 1_000_000  # environment steps to train for
    run_dir: str | None = None  # folder for logs and checkpoint; by default a new one under runs/
    resume: str | None = None  # run folder to go on from, with its settings; flags given now win
    eval_episodes: int = 10  # length of the final evaluation
    device: str = "cpu"  # or cuda, which pays only for larger networks
    torch_threads: int = 1  # more are faster on idle cores, and many times slower on shared ones
    hidden_size: int = 64  # width of the two hidden layers
    num_envs: int = 8  # environments stepped side by side; each adds one episode to a batch
    gamma: float = 0.99  # discount
    estimator: Literal["episode", "causal", "to-go"] = "to-go"  # weight of an action: G_0, gamma^t * G_t, or G_t
    initial_std: float = 0.25  # of continuous actions, whose bounds count as -1 and 1
    learning_rate: float = 1e-3  # of the actor

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            may_be_zero = name in ("seed", "eval_episodes", "gamma")
            if type(value) in (int, float) and not (0 < value < math.inf or (value == 0 and may_be_zero)):
                raise ValueError(f"{name} cannot be {value}")
            if name == "gamma" and value > 1:
                raise ValueError(f"{name} cannot exceed 1")


def make_env(args: Args) -> gym.Env:
    warnings.filterwarnings("ignore", ".*(is out of date|'settotalmass' is deprecated)")  # noise from the v4 tasks
    mujoco.set_mju_user_warning(warnings.warn)  # or MuJoCo writes a log file into the current folder
    try:
        env = gym.make(args.env_id, **json.loads(args.env_kwargs))
    except gym.error.Error as error:
        sys.exit(f"Cannot make {args.env_id}: {error}")
    # Without any time limit, a policy that walks in circles would never finish an episode.
    return env if env.spec and env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, 10_000)


class Batch(NamedTuple):
    """One row for each environment step."""

    obs: Tensor
    actions: Tensor  # as the actor chose them, before make_legal
    rewards: Tensor
    next_obs: Tensor  # at an episode's end, its last observation and not the next one's first
    terminated: Tensor
    ended: Tensor  # terminated, or cut by the time limit
    scores: Tensor  # the episode's raw return so far
    lengths: Tensor  # the episode's length so far


class Env:
    """An environment that flattens its observations, keeps the score, and restarts when an episode ends."""

    def __init__(self, env: gym.Env) -> None:
        self.env, self.space = env, env.observation_space
        self.reset(seed=random.getrandbits(63))  # with seed + i, neighbouring seeds would share streams

    def reset(self, seed: int | None = None) -> None:
        self.receive(self.env.reset(seed=seed)[0], reward=0.0)
        self.score, self.length = 0.0, 0

    def receive(self, raw_obs: Any, reward: float) -> None:
        self.raw_obs, self.obs = raw_obs, np.asarray(flatten(self.space, raw_obs))  # a copy: arrays may be reused
        if not math.isfinite(reward) or np.count_nonzero(np.isfinite(self.obs)) < self.obs.size:  # faster than all()
            raise FloatingPointError("the environment returned NaN or infinity")

    def step(self, action: Any, legal_action: Any) -> tuple:
        """Carry out legal_action, and return the step as a row of a Batch."""
        raw_obs, reward, terminated, truncated, _ = self.env.step(legal_action)
        obs, reward, ended = self.obs, float(reward), bool(terminated or truncated)
        self.receive(raw_obs, reward)
        self.score, self.length = self.score + reward, self.length + 1
        row = obs, action, reward, self.obs, bool(terminated), ended, self.score, self.length
        if ended:
            self.reset()
        return row


class Normalizer(nn.Module):
    """The mean and standard deviation of all rows seen so far, in float64 to keep large features precise."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.std = nn.Buffer(torch.ones(size, dtype=torch.float64))

    def update(self, rows: Tensor) -> None:
        """Pool two groups: the variance within each, plus that between their means."""
        self.count.add_(len(rows))
        share, shift = len(rows) / self.count, rows.double().mean(0) - self.mean
        variance = (1 - share) * (self.std**2 + share * shift**2) + share * rows.double().var(0, correction=0)
        self.mean.add_(share * shift)
        self.std.copy_(variance.sqrt().clamp(min=1e-4))  # a constant feature must not divide by zero


def mlp(inputs: int, outputs: int, args: Args, last_gain: float) -> nn.Sequential:
    width = args.hidden_size
    first, second, last = nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)
    for layer, gain in ((first, math.sqrt(2)), (second, math.sqrt(2)), (last, last_gain)):
        nn.init.orthogonal_(layer.weight, gain)  # a small last gain starts the policy with no preference
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)


class Actor(nn.Module):
    """The policy pi(a|s): a softmax over Discrete actions, or a Gaussian over Box ones."""

    def __init__(self, net: nn.Module, space: Any, args: Args) -> None:
        super().__init__()
        self.net, self.space, self.discrete = net, space, isinstance(space, Discrete)
        if not self.discrete:
            self.log_std = nn.Parameter(torch.full((flatdim(space),), math.log(args.initial_std)))
            bounded = space.bounded_below & space.bounded_above
            low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
            # To the policy, every pair of bounds is -1 and 1, so that all dimensions learn and explore alike.
            self.center, self.radius = ((high + low) / 2).clip(space.low, space.high), (high - low) / 2

    def forward(self, obs: Tensor) -> Distribution:
        if self.discrete:
            return Categorical(logits=self.net(obs), validate_args=False)
        return Independent(Normal(self.net(obs), self.log_std.exp(), validate_args=False), 1, validate_args=False)

    def sample(self, obs: Tensor) -> Tensor:
        """Draw from self(obs) without building it, which would take as long as the network does."""
        outputs = self.net(obs)
        if self.discrete:
            return (outputs - torch.empty_like(outputs).exponential_().log()).argmax(-1)  # the Gumbel-max trick
        return outputs + self.log_std.exp() * torch.randn_like(outputs)

    def make_legal(self, actions: np.ndarray) -> Any:
        """This counts as part of the environment, so log-probabilities are those of the samples."""
        if self.discrete:
            return (actions + self.space.start).tolist()
        actions = actions.reshape(-1, *self.space.shape)
        return (self.center + self.radius * actions).clip(self.space.low, self.space.high).astype(self.space.dtype)


class Agent(nn.Module):
    """Everything that is learned, and so everything that a checkpoint needs in order to act."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.args, self.space, actions = args, env.observation_space, env.action_space
        if not (isinstance(actions, Discrete) or (isinstance(actions, Box) and actions.low.dtype.kind == "f")):
            sys.exit(f"Actions must be Discrete or a Box of floats, but {args.env_id} has {actions}")
        self.actor = Actor(mlp(flatdim(self.space), flatdim(actions), args, last_gain=0.01), actions, args)
        self.obs_stats = Normalizer(flatdim(self.space))

    def observe(self, rows: np.ndarray | Tensor) -> Tensor:
        """Turn flat observations into the networks' input."""
        obs = torch.as_tensor(rows, device=self.args.device)
        obs = (obs.double() - self.obs_stats.mean) / self.obs_stats.std
        return obs.float().clamp(-10, 10)

    @torch.inference_mode()
    def act(self, observation: Any, greedy: bool = False) -> Any:
        """Map one raw observation to a legal action."""
        obs = self.observe(np.array([flatten(self.space, observation)]))
        actions = self.actor(obs).mode if greedy else self.actor.sample(obs)
        return self.actor.make_legal(actions.cpu().numpy())[0]


def collect(agent: Agent, envs: list[Env], args: Args) -> Batch:
    """Play one whole episode in every environment. The rows go episode by episode."""
    episodes: dict[Env, list[tuple]] = {env: [] for env in envs}
    with torch.inference_mode():
        while envs:
            actions = agent.actor.sample(agent.observe(np.array([env.obs for env in envs]))).cpu().numpy()
            for env, action, legal_action in zip(envs, actions, agent.actor.make_legal(actions), strict=True):
                episodes[env].append(env.step(action, legal_action))
            envs = [env for env in envs if env.length > 0]  # the others have just ended their episode
    rows = [row for episode in episodes.values() for row in episode]
    return Batch(*(torch.as_tensor(np.array(column), device=args.device) for column in zip(*rows, strict=True)))


def prepare(agent: Agent, batch: Batch) -> Batch:
    """Turn a raw batch into what the networks learn from."""
    obs, next_obs, rewards = agent.observe(batch.obs), agent.observe(batch.next_obs), batch.rewards
    agent.obs_stats.update(batch.obs)  # only now, so that obs is exactly what the policy acted on
    return batch._replace(obs=obs, next_obs=next_obs, rewards=rewards.float())


def discounted_sum(terms: Tensor, discount: float, stop: Tensor) -> Tensor:
    """sum_k discount^k * terms[t + k] for every t, up to and including the first row where stop is set."""
    sums, carry = terms.cpu().numpy().copy(), discount * ~stop.cpu().numpy()  # numpy is faster in a loop
    for t in reversed(range(len(sums) - 1)):
        sums[t] += carry[t] * sums[t + 1]
    return torch.as_tensor(sums, device=terms.device)


def estimate_returns(batch: Batch, args: Args) -> Tensor:
    """The return that each action is credited with."""
    returns, t = discounted_sum(batch.rewards, args.gamma, stop=batch.ended), batch.lengths - 1  # G_t
    if args.estimator == "episode":  # the gradient of the discounted return, as the log-gradient trick gives it
        return returns[torch.arange(len(t), device=t.device) - t]  # G_0
    if args.estimator == "causal":  # the same gradient, without the noise of the rewards before the action
        return args.gamma**t * returns
    return returns  # what everyone uses: biased for gamma < 1, but late steps count as much as early ones


def update_actor(actor: Actor, optimizer: Optimizer, batch: Batch, weights: Tensor, args: Args) -> dict[str, Tensor]:
    """One step along the mean over environments of  sum_t grad log pi(a_t|s_t) * weights_t."""
    policy = actor(batch.obs)
    loss = -(policy.log_prob(batch.actions) * weights).sum() / args.num_envs
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"policy_loss": loss, "entropy": policy.entropy().mean()}


def update(agent: Agent, optimizer: Optimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    return update_actor(agent.actor, optimizer, batch, estimate_returns(batch, args), args)


def evaluate(agent: Agent, env: Env, episodes: int) -> list[float]:
    """The raw returns of some new episodes. Nothing is learned, not even the statistics."""
    returns: list[float] = []
    while len(returns) < episodes:
        action = agent.act(env.raw_obs)
        row = Batch(*env.step(action, action))  # only to read the row by name
        if row.ended:
            returns.append(float(row.scores))
    return returns


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(32))


def load_checkpoint(run_dir: str) -> dict[str, Any]:
    return torch.load(Path(run_dir, "checkpoint.pt"), map_location="cpu", weights_only=True)


class Run(ExitStack):
    """The bookkeeping: step count, progress bar, TensorBoard and checkpoint. No learning happens here."""

    def __init__(self, args: Args, agent: Agent, optimizer: Optimizer) -> None:
        super().__init__()
        self.args, self.agent, self.optimizer = args, agent, optimizer
        self.script, self.step = Path(inspect.getfile(type(agent).__init__)).stem, 0  # the file that can rebuild it
        if args.resume:
            self.restore(load_checkpoint(args.resume))
        name = re.sub(r"[^\w.]", "-", f"{args.env_id}__{self.script}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}")
        self.dir = Path(args.run_dir or f"runs/{name}")
        if (self.dir / "checkpoint.pt").exists():
            sys.exit(f"{self.dir} already holds a run: choose another --run-dir")
        self.dir.mkdir(parents=True, exist_ok=True)
        with open(self.dir / "settings.json", "x") as file:  # "x": of two runs that start together, one stops here
            json.dump(vars(args), file, indent=2)
        self.save()
        self.writer = self.enter_context(SummaryWriter(self.dir))
        pause = 0.5 if sys.stderr.isatty() else 30  # seconds between redraws, all of which a log file would keep
        self.bar = tqdm(total=args.total_timesteps, initial=self.step, unit="step", mininterval=pause, miniters=1)
        self.callback(self.bar.close)
        self.recent_scores: deque[float] = deque(maxlen=50)
        self.started_at = time.perf_counter()

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["script"] != self.script:
            sys.exit(f"{self.args.resume} is a run of {saved['script']}.py")
        if saved["step"] >= self.args.total_timesteps:
            sys.exit(f"{self.args.resume} has done its {saved['step']} steps: raise --total-timesteps to go on")
        self.step = saved["step"]
        self.agent.load_state_dict(saved["agent"])
        # The moments only: the learning rates are those of the present settings.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": saved["optimizer"]["state"]})
        seed_everything(hash((self.args.seed, self.step)))  # or the run would replay its first episodes

    def save(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self.agent.state_dict().values()):
            raise FloatingPointError("the agent's weights hold NaN or infinity")
        saved = {"format": 1, "script": self.script, "args": vars(self.args), "step": self.step}
        saved |= {"agent": self.agent.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(saved, self.dir / "checkpoint.tmp")
        (self.dir / "checkpoint.tmp").replace(self.dir / "checkpoint.pt")  # atomic: a crash leaves the old one whole
        self.saved_at = time.perf_counter()

    def log(self, batch: Batch, losses: dict[str, Tensor]) -> None:
        scalars = {f"losses/{name}": loss.item() for name, loss in losses.items()}
        if not math.isfinite(sum(scalars.values())):
            raise FloatingPointError(f"a loss is NaN or infinity: {scalars}")
        for row in batch.ended.nonzero().flatten().tolist():
            self.recent_scores.append(batch.scores[row].item())
            self.writer.add_scalar("charts/episodic_return", self.recent_scores[-1], self.step + row + 1)
            self.writer.add_scalar("charts/episodic_length", batch.lengths[row].item(), self.step + row + 1)
            self.bar.set_postfix_str(f"return {sum(self.recent_scores) / len(self.recent_scores):.1f}", refresh=False)
        self.step += len(batch.obs)
        self.bar.update(min(self.step, self.args.total_timesteps) - self.bar.n)
        finished = self.step >= self.args.total_timesteps
        if finished or self.step % 1000 < len(batch.obs):  # logging every small batch would cost more than learning
            scalars["charts/SPS"] = (self.step - self.bar.initial) / (time.perf_counter() - self.started_at)
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, self.step)
        self.writer.flush()  # so that a killed run keeps its logs
        if finished or time.perf_counter() - self.saved_at > 15:
            self.save()

    def report(self, returns: list[float]) -> None:
        self.bar.close()
        if returns:
            self.writer.add_scalar("eval/episodic_return", np.mean(returns), self.step)
            print(f"Evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes")
        print(f"Run folder: {self.dir}")


def train(args: Args) -> Agent:
    torch.set_num_threads(args.torch_threads)
    seed_everything(args.seed)
    eval_env = make_env(args)
    agent = Agent(eval_env, args).to(args.device)
    optimizer = Adam(agent.actor.parameters(), args.learning_rate, fused=True)
    with eval_env, Run(args, agent, optimizer) as run:
        envs = [Env(run.enter_context(make_env(args))) for _ in range(args.num_envs)]
        while run.step < args.total_timesteps:
            remaining = 1 - run.step / args.total_timesteps  # step sizes fall to zero, so that the policy settles
            optimizer.param_groups[0]["lr"] = remaining * args.learning_rate
            batch = prepare(agent, collect(agent, envs, args))
            run.log(batch, update(agent, optimizer, batch, args))
        run.report(evaluate(agent, Env(eval_env), args.eval_episodes))
    return agent


def parse_args(defaults: Args) -> Args:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C just exits: a KeyboardInterrupt can deadlock other threads
    sys.path.append(".")  # so that --env-id module:Id finds a module in the current folder
    first_pass = ArgumentParser(add_help=False, allow_abbrev=False)
    first_pass.add_argument("--resume")
    if resume := first_pass.parse_known_args()[0].resume:  # the saved settings become the defaults
        vars(defaults).update(load_checkpoint(resume)["args"], run_dir=None)
    return tyro.cli(Args, default=defaults)


if __name__ == "__main__":
    train(parse_args(Args()))
