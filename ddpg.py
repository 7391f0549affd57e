"""Deep deterministic policy gradient (DDPG): move a deterministic actor mu(s) along the gradient dQ/da of a critic.

    y = r_t + gamma * r_{t+1} + ... + gamma^(n-1) * r_{t+n-1} + gamma^n * Q'(s_{t+n}, mu'(s_{t+n}))
    Q minimizes  mean (Q(s_t, a_t) - y)^2,    mu maximizes  mean Q(s, mu(s))

Unlike the other scripts, this one is off-policy: Q learns from a replay buffer, and the slowly moving target networks
Q' and mu' keep y stable. It needs bounded continuous actions.
Silver et al. (2014), https://proceedings.mlr.press/v32/silver14.html
Lillicrap et al. (2016), https://arxiv.org/abs/1509.02971
Usage: python ddpg.py --env-id Walker2d-v4
"""

import json
import math
import os
import random
import re
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, flatdim, flatten
from torch import Tensor, nn, optim
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    env_id: str = "Pendulum-v1"  # Gymnasium id, or module:Id
    env_kwargs: str = "{}"  # JSON keyword arguments for gym.make, such as max_episode_steps
    seed: int = 1  # seed of Python, NumPy, PyTorch and the environments
    total_timesteps: int = 1_000_000  # number of environment steps
    run_dir: str | None = None  # output directory; by default a new one under runs/
    resume: str | None = None  # run directory to resume from; explicit settings override the saved ones
    eval_episodes: int = 10  # number of episodes in the final evaluation
    device: str = "cpu"  # PyTorch device
    torch_threads: int = 1  # number of PyTorch threads; more than 1 is slow on shared cores
    num_threads: int = 2  # number of threads that step MuJoCo environments

    hidden_size: int = 256  # width of the two hidden layers
    num_envs: int = 8  # number of parallel environments
    gamma: float = 0.99  # discount factor
    n_step: int = 3  # number of rewards in the critic's target; 1 is the original DDPG
    exploration_noise: float = 0.1  # standard deviation of the noise on actions scaled to [-1, 1]
    buffer_size: int = 1_000_000  # number of steps in the replay buffer
    learning_starts: int = 10_000  # number of steps with random actions before the first update
    batch_size: int = 128  # number of replayed steps per update
    update_every: int = 4  # environment steps per update of the critic
    policy_frequency: int = 2  # updates of the critic per update of the actor and the target networks
    tau: float = 0.02  # fraction by which the target networks move towards the trained ones
    learning_rate: float = 5e-4  # Adam learning rate of the actor
    critic_learning_rate: float = 1e-3  # Adam learning rate of the critic

    __slots__ = ("__dict__", "explicit_names")  # this and __new__ only serve resume, in resolve_args

    def __new__(cls, *_: Any, **kwargs: Any) -> Args:
        args: Any = super().__new__(cls)
        args.explicit_names = set(kwargs)  # all other settings come from the checkpoint
        return args


# ---- Algorithm ----


class Transitions(NamedTuple):
    """One step of each environment. Observations are flattened but not normalized."""

    obs: Tensor
    actions: Tensor  # in [-1, 1], before to_env_actions
    rewards: Tensor
    next_obs: Tensor  # where done, the episode's final observation
    terminated: Tensor
    done: Tensor  # terminated or truncated


class Minibatch(NamedTuple):
    """Replayed sequences of up to n_step steps. Observations are normalized."""

    obs: Tensor  # s_t
    actions: Tensor  # a_t
    rewards: Tensor  # r_t + gamma * r_{t+1} + ... + gamma^(n-1) * r_{t+n-1}
    next_obs: Tensor  # s_{t+n}
    discounts: Tensor  # gamma^n, or 0 after termination


@torch.no_grad()
def collect_transitions(agent: Agent, envs: VectorEnv, logger: Logger, args: Args) -> Iterator[Transitions]:
    """Yield steps of the current actor with exploration noise."""
    obs, infos = envs.reset()
    while True:
        means = agent.actor(agent.observe(obs))
        noisy_actions = means + args.exploration_noise * torch.randn_like(means)
        if logger.global_step < args.learning_starts:
            noisy_actions.uniform_(-1, 1)
        actions = noisy_actions.clamp(-1, 1).cpu().numpy()  # the critic must see the action that was executed
        new_obs, rewards, terminated, truncated, infos = envs.step(agent.actor.to_env_actions(actions))
        for info in infos:  # where done, envs has reset, and has kept the last step in final_info and final_obs
            logger.log_step(info.get("final_info", info))
        next_obs = np.array([info.get("final_obs", row) for info, row in zip(infos, new_obs, strict=True)])
        columns = (obs, actions, rewards, next_obs, terminated, terminated | truncated)
        yield Transitions(*(torch.as_tensor(column, device=args.device) for column in columns))
        obs = new_obs


class ReplayBuffer:
    """The latest transitions, in ring buffers with the leading shape (capacity, num_envs)."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        self.args = args
        self.step_count = 0  # per environment
        self.squared_reward_sum = 0.0
        self.capacity = math.ceil(min(args.buffer_size, args.total_timesteps) / args.num_envs)
        allocate = partial(torch.empty, self.capacity, args.num_envs, device=args.device)
        self.obs = allocate(flatdim(env.observation_space))  # minus obs_origin, so float32 suffices for any offset
        self.actions = allocate(flatdim(env.action_space))
        self.rewards = allocate()
        self.next_obs = allocate(flatdim(env.observation_space))  # minus obs_origin
        self.terminated = allocate(dtype=torch.bool)
        self.done = allocate(dtype=torch.bool)

    def add(self, transitions: Transitions) -> None:
        if self.step_count == 0:
            self.obs_origin = transitions.obs[0].double()
        t = self.step_count % self.capacity
        self.obs[t] = transitions.obs.double() - self.obs_origin
        self.actions[t] = transitions.actions
        self.rewards[t] = transitions.rewards
        self.next_obs[t] = transitions.next_obs.double() - self.obs_origin
        self.terminated[t] = transitions.terminated
        self.done[t] = transitions.done
        self.step_count += 1
        self.squared_reward_sum += transitions.rewards.square().mean().item()
        self.reward_scale = math.sqrt(self.squared_reward_sum / self.step_count)  # the root mean square

    def sample(self, agent: Agent) -> Minibatch:
        args = self.args
        env = torch.randint(args.num_envs, (args.batch_size,), device=args.device)
        t = torch.randint_like(env, max(0, self.step_count - self.capacity), self.step_count - args.n_step + 1)
        t %= self.capacity
        obs = agent.observe(self.obs[t, env] + self.obs_origin)
        actions = self.actions[t, env]
        rewards = self.rewards[t, env]
        discounts = torch.full_like(rewards, args.gamma)
        for _ in range(args.n_step - 1):
            not_done = ~self.done[t, env]  # the sum stops at the end of the episode
            t = (t + not_done) % self.capacity
            rewards += not_done * discounts * self.rewards[t, env]
            discounts = torch.where(not_done, args.gamma * discounts, discounts)
        next_obs = agent.observe(self.next_obs[t, env] + self.obs_origin)
        return Minibatch(obs, actions, rewards, next_obs, discounts * ~self.terminated[t, env])  # truncation bootstraps


def update_critic(agent: Agent, optimizer: optim.Adam, batch: Minibatch, reward_scale: float) -> dict[str, Tensor]:
    with torch.no_grad():
        next_values = agent.target_critic(batch.next_obs, agent.target_actor(batch.next_obs))
        targets = batch.rewards + batch.discounts * next_values  # y
    values = agent.critic(batch.obs, batch.actions)
    loss = ((values - targets) ** 2).mean()
    optimizer.zero_grad()
    (loss / reward_scale**2).backward()  # so that the units of the reward cancel
    optimizer.step()
    explained_variance = 1 - (targets - values).var(correction=0) / (targets.var(correction=0) + 1e-8 * reward_scale**2)
    return {"qf1_loss": loss, "qf1_values": values.mean(), "explained_variance": explained_variance}


def update_actor(agent: Agent, optimizer: optim.Adam, batch: Minibatch, reward_scale: float) -> dict[str, Tensor]:
    loss = -agent.critic(batch.obs, agent.actor(batch.obs)).mean()  # its gradient is -dQ/da * dmu/dtheta
    optimizer.zero_grad()
    (loss / reward_scale).backward(inputs=optimizer.param_groups[0]["params"])  # the critic must not learn from this
    optimizer.step()
    return {"actor_loss": loss}


@torch.no_grad()
def update_targets(agent: Agent, tau: float) -> None:
    for target, network in ((agent.target_actor, agent.actor), (agent.target_critic, agent.critic)):
        for target_parameter, parameter in zip(target.parameters(), network.parameters(), strict=True):
            target_parameter.lerp_(parameter, tau)  # theta' += tau * (theta - theta')


def train(args: Args, agent_class: type[Agent] | None = None, callback: Callable | None = None) -> Agent:
    """Train, save and evaluate an agent. callback(agent, global_step) runs after each update."""
    with ExitStack() as stack:
        args, env, agent = initialize(args, agent_class, stack)
        optimizer = make_optimizer(agent)
        buffer = ReplayBuffer(env, args)
        envs = VectorEnv(env, args, stack)
        logger = Logger(agent, optimizer, env, callback, stack)
        collector = collect_transitions(agent, envs, logger, args)
        # A checkpoint has no buffer, so after a resume the loaded actor refills it before the first update.
        refill_steps = min(args.learning_starts, (args.total_timesteps - logger.global_step) // 2)
        warmup_steps = max(args.learning_starts - logger.global_step, refill_steps, (args.n_step - 1) * args.num_envs)
        update_count = 0
        losses: dict[str, Tensor] = {}
        while logger.global_step < args.total_timesteps:
            lr_scale = 1 - logger.global_step / args.total_timesteps  # linear annealing
            transitions = next(collector)
            agent.obs_stats.update(transitions.obs)
            buffer.add(transitions)
            optimizer.param_groups[0]["lr"] = lr_scale * args.learning_rate
            optimizer.param_groups[1]["lr"] = lr_scale * args.critic_learning_rate
            optimizer.param_groups[2]["lr"] = lr_scale * args.critic_learning_rate * buffer.reward_scale  # Q's units
            while update_count * args.update_every < buffer.step_count * args.num_envs - warmup_steps:
                update_count += 1
                if buffer.reward_scale > 0:  # there is nothing to learn before the first reward
                    batch = buffer.sample(agent)
                    losses |= update_critic(agent, optimizer, batch, buffer.reward_scale)
                    if update_count % args.policy_frequency == 0:
                        losses |= update_actor(agent, optimizer, batch, buffer.reward_scale)
                        update_targets(agent, args.tau)
            logger.log_update(losses)
        logger.log_evaluation(env)
    return agent


# ---- Networks ----


class Actor(nn.Module):
    """The policy mu(s), with actions in [-1, 1]."""

    def __init__(self, input_size: int, space: Any, width: int) -> None:
        super().__init__()
        is_float_box = isinstance(space, Box) and space.low.dtype.kind == "f"
        if not is_float_box or np.maximum(-space.low, space.high, dtype=float).max() >= 1e18:  # finfo.max is unbounded
            sys.exit(f"action_space must be a bounded Box of floats, got {space}")
        linear = [nn.Linear(input_size, width), nn.Linear(width, width), nn.Linear(width, flatdim(space))]
        self.net = nn.Sequential(linear[0], nn.ReLU(), linear[1], nn.ReLU(), linear[2], nn.Tanh())
        self.space = space
        self.action_scale = space.high / 2 - space.low / 2  # maps [-1, 1] to the bounds
        self.action_bias = space.low + self.action_scale

    def forward(self, obs: Tensor) -> Tensor:
        return self.net(obs)

    def to_env_actions(self, actions: np.ndarray) -> Any:
        actions = self.action_bias + self.action_scale * actions.reshape(-1, *self.space.shape)
        return actions.clip(self.space.low, self.space.high).astype(self.space.dtype)


class Critic(nn.Module):
    """Q(s, a), in the reward's units. LayerNorm bounds its values for untried actions, which the actor exploits."""

    def __init__(self, input_size: int, width: int) -> None:
        super().__init__()
        linear = [nn.Linear(input_size, width), nn.Linear(width, width), nn.Linear(width, 1)]
        nn.init.zeros_(linear[2].weight)  # any other initial Q would assume a reward scale
        nn.init.zeros_(linear[2].bias)
        relu = nn.ReLU(inplace=True)
        self.net = nn.Sequential(linear[0], nn.LayerNorm(width), relu, linear[1], nn.LayerNorm(width), relu, linear[2])

    def forward(self, obs: Tensor, actions: Tensor) -> Tensor:
        return self.net(torch.cat([obs, actions], dim=-1)).squeeze(-1)


class RunningMeanStd(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))  # float32 would lose a feature with an offset
        self.std = nn.Buffer(torch.zeros(size, dtype=torch.float64))

    def update(self, samples: Tensor) -> None:
        """Merge the samples' moments into the running ones, by Chan's parallel algorithm."""
        variance, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        weight = len(samples) / self.count.add_(len(samples))
        self.std.copy_(((1 - weight) * (self.std**2 + weight * (mean - self.mean) ** 2) + weight * variance).sqrt())
        self.mean.lerp_(mean, weight)

    def divide_by_std(self, values: Tensor) -> Tensor:
        signs = values.sign() * (10 if self.count else 1)  # a constant feature's first change is an outlier
        return torch.where(self.std > 0, values / self.std, signs)  # unlike an epsilon, a sign has no units


class Agent(nn.Module):
    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__()
        self.args = args
        self.space = env.observation_space
        self.actor = Actor(flatdim(self.space), env.action_space, args.hidden_size)
        self.critic = Critic(flatdim(self.space) + flatdim(env.action_space), args.hidden_size)
        self.target_actor = deepcopy(self.actor).requires_grad_(False)
        self.target_critic = deepcopy(self.critic).requires_grad_(False)
        self.obs_stats = RunningMeanStd(flatdim(self.space))

    def observe(self, flat_obs: np.ndarray | Tensor) -> Tensor:
        """Convert flattened observations to network inputs."""
        obs = torch.as_tensor(flat_obs, device=self.args.device)
        if not obs.isfinite().all():
            raise FloatingPointError("the environment returned an observation with NaN or infinity")
        return self.obs_stats.divide_by_std(obs.double() - self.obs_stats.mean).float().clamp(-10, 10)

    @torch.inference_mode()
    def act(self, observation: Any, greedy: bool = False) -> Any:
        """Return an element of the action space for one raw observation. The policy is always greedy."""
        actions = self.actor(self.observe(np.array([flatten(self.space, observation)])))
        return self.actor.to_env_actions(actions.cpu().numpy())[0]

    @torch.inference_mode()
    def compute_fingerprint(self) -> list[float]:
        """Return the policy's outputs for fixed inputs. They differ if other code loads the same weights."""
        return self.actor(self.observe(torch.arange(8 * flatdim(self.space)).view(8, -1).sin())).flatten().tolist()


# ---- Infrastructure ----

POSITIVE_ARGS = {"total_timesteps", "torch_threads", "hidden_size", "num_envs", "batch_size", "learning_rate"}
POSITIVE_ARGS |= {"num_threads", "n_step", "buffer_size", "update_every", "policy_frequency", "tau"}
POSITIVE_ARGS |= {"critic_learning_rate"}
MAXIMA = {"eval_episodes": math.inf, "gamma": 1, "tau": 1, "exploration_noise": math.inf, "learning_starts": math.inf}
FIXED_ARGS = {"hidden_size"}  # these define what the saved weights mean
signal_times: list[float] = []


def make_env(args: Args) -> gym.Env:
    warnings.filterwarnings("ignore", ".*is out of date")  # the v4 tasks are the usual benchmark
    mujoco.MjLogConfig().set()  # no MUJOCO_LOG.TXT: CheckedEnv reports divergence
    try:
        env = gym.make(args.env_id, **json.loads(args.env_kwargs))
    except gym.error.UnregisteredEnv as error:
        sys.exit(f"env_id {args.env_id} is not registered: {error} To import its module first, write module:Id.")
    for name in ("observation_space", "action_space"):  # reset does not seed them, and instances may share them
        vars(env.unwrapped)[name] = deepcopy(getattr(env.unwrapped, name))
        getattr(env.unwrapped, name).seed(random.getrandbits(32))
    env = gym.wrappers.RecordEpisodeStatistics(CheckedEnv(env), stats_key="raw_episode")
    return env  # add wrappers here: outside RecordEpisodeStatistics, they leave the logged return raw


class CheckedEnv(gym.Wrapper):
    def step(self, action: Any) -> Any:
        if signal_times:
            raise KeyboardInterrupt("stopped by a signal; --resume continues the run")
        obs, reward, terminated, truncated, info = self.env.step(action)
        data: Any = getattr(self.unwrapped, "data", None)
        if isinstance(data, mujoco.MjData) and data.warning.number[mujoco.mjtWarning.mjWARN_BADQACC]:
            raise FloatingPointError(f"the MuJoCo simulation diverged, with the reward {reward}")
        if not math.isfinite(reward):
            raise FloatingPointError(f"the environment returned the reward {reward}")
        return obs, float(reward), terminated, truncated, dict(info)  # an environment may reuse its info


class EnvGroup(gym.vector.SyncVectorEnv):
    def _add_info(self, infos: Any, info: dict, index: int) -> Any:
        infos.setdefault(index, {}).update(info)  # merging into arrays is slow, and fails on values of unequal shapes
        return infos


class VectorEnv:
    """Environments that reset in the step that ends an episode. MuJoCo releases the GIL, so groups step on threads."""

    def __init__(self, env: Any, args: Args, stack: ExitStack) -> None:
        is_plain = len(env.spec.additional_wrappers) == 2 and not env.render_mode  # other code may not be thread-safe
        thread_count = args.num_threads if is_plain and "gymnasium.envs.mujoco" in str(env.spec.entry_point) else 1
        group_count = min(thread_count, math.ceil(args.num_envs / 4))  # a smaller group does not pay for its thread
        env_fns: Any = [lambda: stack.enter_context(gym.wrappers.FlattenObservation(make_env(args)))] * args.num_envs
        self.groups = [EnvGroup(list(fns), autoreset_mode="SameStep") for fns in np.array_split(env_fns, group_count)]
        self.pool = stack.enter_context(ThreadPoolExecutor(group_count))

    def reset(self) -> tuple[np.ndarray, list[Any]]:
        results = [group.reset(seed=[random.getrandbits(32) for _ in group.envs]) for group in self.groups]
        obs, infos = zip(*results, strict=True)
        return np.concatenate(obs), [info for group_infos in infos for info in group_infos.values()]

    def step(self, actions: Any) -> tuple[Any, ...]:
        first, *others = np.array_split(actions, len(self.groups))
        futures = [self.pool.submit(group.step, part) for group, part in zip(self.groups[1:], others, strict=True)]
        *arrays, infos = zip(self.groups[0].step(first), *(future.result() for future in futures), strict=True)
        return *map(np.concatenate, arrays), [info for group_infos in infos for info in group_infos.values()]


def check_episode_length(env: Any, length: int) -> None:
    if length > 100_000 and not env.spec.max_episode_steps:
        sys.exit("an episode has not ended after 100000 steps: set max_episode_steps in env_kwargs")


def evaluate_episode(agent: Agent, env: gym.Env) -> float:
    """Return the raw return of one new episode in an environment from make_env."""
    observation, info = env.reset(seed=random.getrandbits(32))
    while "raw_episode" not in info:
        check_episode_length(env, env.get_wrapper_attr("episode_lengths"))
        observation, *_, info = env.step(agent.act(observation))
    return info["raw_episode"]["r"]


def make_optimizer(agent: Agent) -> optim.Adam:
    """The groups are: the actor and any new layers; the critic's hidden layers; its output layer."""
    trained = {name: parameter for name, parameter in agent.named_parameters() if parameter.requires_grad}
    others = [parameter for name, parameter in trained.items() if not name.startswith("critic.")]
    output = [parameter for name, parameter in trained.items() if name.startswith("critic.net.6.")]
    hidden = [parameter for parameter in trained.values() if parameter not in {*others, *output}]
    groups: list[dict] = [{"params": others}, {"params": hidden}, {"params": output, "eps": 1e-20}]
    return optim.Adam(groups, fused=True)


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    return torch.load(path if os.path.isfile(path) else Path(path, "checkpoint.pt"), "cpu", weights_only=True)


def make_agent(env: gym.Env, args: Args, agent_class: type[Agent] | None) -> Agent:
    try:
        flatdim(env.observation_space)
    except NotImplementedError, ValueError:
        sys.exit(f"observation_space must flatten to a fixed size, got {env.observation_space}")
    agent = (agent_class or Agent)(env, args).to(args.device)
    if args.resume:
        checkpoint = load_checkpoint(args.resume)
        if checkpoint["script"] != Path(type(agent).__init__.__code__.co_filename).stem:
            sys.exit(f"{args.resume} is a run of {checkpoint['script']}.py")
        agent.load_state_dict(checkpoint["agent"])
        fingerprint = agent.compute_fingerprint()
        if not np.allclose(fingerprint, checkpoint.get("fingerprint", fingerprint), 0.01, 0.01, equal_nan=True):
            sys.exit(f"{args.resume} is a run of an edited script or Agent subclass: this code would act differently")
    return agent


def load_agent(path: str | Path, agent_class: type[Agent] = Agent) -> Agent:
    """Return the agent of a run directory or checkpoint file, on the CPU."""
    args = resolve_args(Args(resume=str(path), device="cpu"))
    with closing(make_env(args)) as env:
        return make_agent(env, args, agent_class)


class Logger:
    """Counts steps, and writes TensorBoard scalars, the progress bar and checkpoints."""

    def __init__(self, agent: Agent, optimizer: optim.Adam, env: gym.Env, callback: Any, stack: ExitStack) -> None:
        self.agent = agent
        self.optimizer = optimizer
        self.callback = callback
        self.global_step = 0
        args = agent.args
        if args.resume:
            checkpoint = load_checkpoint(args.resume)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": checkpoint["optimizer"]["state"]})
            self.global_step = checkpoint["step"]
        if self.global_step >= args.total_timesteps:
            sys.exit(f"total_timesteps must exceed the checkpoint's {self.global_step}, got {args.total_timesteps}")
        seed_generators(args.seed, "start", self.global_step)  # a resumed run must not repeat its first episodes
        script = Path(type(agent).__init__.__code__.co_filename).stem
        name = f"{args.env_id}__{script}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.run_dir = Path(args.run_dir or "runs/" + re.sub(r"[^\w.]", "-", name))
        self.run_dir.mkdir(parents=True, exist_ok=not (self.run_dir / "checkpoint.pt").exists())
        settings = json.loads(json.dumps(vars(args), default=str))  # weights_only loading refuses a Path
        with open(self.run_dir / "settings.json", "x") as file:  # exclusive: never overwrite another run
            json.dump(settings, file, indent=2)
        self.metadata = {"format": 1, "script": script, "args": settings, "env": str(env)}
        self.writer = stack.enter_context(SummaryWriter(self.run_dir))
        self.save_checkpoint()
        stack.callback(print, f"Run directory: {self.run_dir}")
        stack.push(lambda error_type, *_: None if error_type is FloatingPointError else self.save_checkpoint())
        self.progress = stack.enter_context(tqdm(total=args.total_timesteps, initial=self.global_step, unit="step"))
        self.progress.mininterval = 0.5 if sys.stderr.isatty() else 30  # a log file keeps every redraw
        self.recent_returns: deque[float] = deque(maxlen=50)

    def save_checkpoint(self) -> None:
        if not all(tensor.isfinite().all() for tensor in self.agent.state_dict().values()):
            raise FloatingPointError(f"the weights hold NaN or infinity at step {self.global_step}")
        self.writer.flush()
        state = {"step": self.global_step, "agent": self.agent.state_dict(), "optimizer": self.optimizer.state_dict()}
        with open(self.run_dir / "checkpoint.tmp", "wb") as file:
            torch.save(self.metadata | state | {"fingerprint": self.agent.compute_fingerprint()}, file)
            file.flush()
            os.fsync(file)
        os.replace(file.name, self.run_dir / "checkpoint.pt")  # atomic: a crash keeps the previous checkpoint
        self.checkpoint_time = time.monotonic()

    def log_step(self, info: dict[str, Any]) -> None:
        self.global_step += 1
        if episode := info.get("raw_episode"):
            self.writer.add_scalar("charts/episodic_return", episode["r"], self.global_step)
            self.writer.add_scalar("charts/episodic_length", episode["l"], self.global_step)
            if info.get("is_success") is not None:
                self.writer.add_scalar("charts/success_rate", float(info["is_success"]), self.global_step)
            self.recent_returns.append(episode["r"])
            self.progress.set_postfix_str(f"return {sum(self.recent_returns) / len(self.recent_returns):.5g}", False)

    def log_update(self, losses: dict[str, Tensor]) -> None:
        scalars = {f"losses/{name}": loss.item() for name, loss in losses.items()}
        if not math.isfinite(sum(scalars.values())):
            raise FloatingPointError(f"a loss is NaN or infinity at step {self.global_step}: {scalars}")
        scalars["charts/SPS"] = (self.global_step - self.progress.initial) / self.progress.format_dict["elapsed"]
        if self.global_step // 1000 > self.progress.n // 1000 or self.global_step >= self.agent.args.total_timesteps:
            for tag, value in scalars.items():  # after every update, this would be slow and fill the disk
                self.writer.add_scalar(tag, value, self.global_step)
        self.progress.update(min(self.global_step, self.agent.args.total_timesteps) - self.progress.n)
        if self.global_step >= self.agent.args.total_timesteps or time.monotonic() - self.checkpoint_time > 15:
            self.save_checkpoint()
        if self.callback and losses:
            self.callback(self.agent, self.global_step)
        seed_generators(self.agent.args.seed, self.global_step)  # so that a callback's random draws change nothing

    def log_evaluation(self, env: gym.Env) -> None:
        self.progress.close()
        try:
            if returns := [evaluate_episode(self.agent, env) for _ in range(self.agent.args.eval_episodes)]:
                self.writer.add_scalar("eval/episodic_return", np.mean(returns), self.global_step)
                print(f"Evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes")
        except SystemExit as error:  # from check_episode_length; the caller still gets the trained agent
            print(f"No evaluation: {error}")


def handle_signal(number: int, frame: Any) -> None:
    signal_times.append(time.monotonic())  # CheckedEnv raises later: an exception here could leave a lock held
    if signal_times[-1] - signal_times[0] > 0.05:  # a second signal, not one sent to both the process and its group
        os._exit(128 + number)


def seed_generators(*keys: object) -> None:
    random.seed(repr(keys))
    np.random.seed(random.getrandbits(32))
    torch_seed = random.getrandbits(32)
    for generator in (torch.default_generator, *torch.cuda.default_generators):  # torch.manual_seed is much slower
        generator.manual_seed(torch_seed)


def resolve_args(args: Any) -> Args:
    """Return a copy of args with plain Python values, and with the checkpoint's settings where none was given."""
    args = deepcopy(args)
    saved = load_checkpoint(args.resume)["args"] | {"run_dir": None} if args.resume else {}
    for name, value in vars(args).items():
        if name in saved and name not in args.explicit_names and value == getattr(type(args), name, None):
            value = saved[name]
        if name in FIXED_ARGS and name in saved and value != saved[name]:
            sys.exit(f"{name} must stay {saved[name]} to resume {args.resume}, got {value}")
        if name in POSITIVE_ARGS and not 0 < value < math.inf:
            sys.exit(f"{name} must be positive and finite, got {value}")
        if name in MAXIMA and not (0 <= value <= MAXIMA[name] and math.isfinite(value)):
            sys.exit(f"{name} must be finite and in [0, {MAXIMA[name]}], got {value}")
        setattr(args, name, value.item() if isinstance(value, np.generic) else value)
    if isinstance(args.env_kwargs, dict):
        args.env_kwargs = json.dumps(args.env_kwargs, default=np.generic.item)
    return args


def initialize(args: Args, agent_class: type[Agent] | None, stack: ExitStack) -> tuple[Args, gym.Env, Agent]:
    args = resolve_args(args)
    if args.total_timesteps <= max(args.learning_starts, args.n_step * args.num_envs):
        sys.exit(f"total_timesteps must exceed learning_starts and n_step * num_envs, got {args.total_timesteps}")
    if args.buffer_size < args.n_step * args.num_envs:
        sys.exit(f"buffer_size must be at least n_step * num_envs, got {args.buffer_size}")
    stack.callback(signal_times.clear)
    with suppress(ValueError):  # only the main thread can set handlers
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, handle_signal))
    torch.set_num_threads(args.torch_threads)
    seed_generators(args.seed)
    env = stack.enter_context(make_env(args))
    return args, env, make_agent(env, args, agent_class)


def parse_args(defaults: Args) -> Args:
    sys.path.append(".")  # lets --env-id module:Id import from the working directory
    args = tyro.cli(Args, default=defaults, description=__doc__)
    if args.resume:  # parse again, with the saved settings as the defaults
        args = tyro.cli(Args, default=resolve_args(type(defaults)(resume=args.resume)))
    return args


if __name__ == "__main__":
    train(parse_args(Args()))
