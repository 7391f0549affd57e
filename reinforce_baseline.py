"""REINFORCE with a baseline: credit each action only with the return in excess of a learned state value V(s).

    grad J = mean over episodes of  sum_t grad log pi(a_t|s_t) * (G_t - V(s_t)),    G_t = sum_k gamma^k * r_{t+k}
    V minimizes  mean (V(s_t) - G_t)^2

Change from reinforce.py: the critic V. A baseline that is independent of the action reduces variance and adds no bias.
Williams (1992), https://doi.org/10.1007/BF00992696
Usage: python reinforce_baseline.py --env-id CartPole-v1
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
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Discrete, flatdim, flatten
from torch import Tensor, nn, optim
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    env_id: str = "CartPole-v1"  # Gymnasium id, or module:Id
    env_kwargs: str = "{}"  # JSON keyword arguments for gym.make, such as max_episode_steps
    seed: int = 1  # seed of Python, NumPy, PyTorch and the environments
    total_timesteps: int = 1_000_000  # number of environment steps
    run_dir: str | None = None  # output directory; by default a new one under runs/
    resume: str | None = None  # run directory to resume from; explicit settings override the saved ones
    eval_episodes: int = 10  # number of episodes in the final evaluation
    device: str = "cpu"  # PyTorch device
    torch_threads: int = 1  # number of PyTorch threads; more than 1 is slow on shared cores

    hidden_size: int = 32  # width of the two hidden layers
    num_envs: int = 4  # number of parallel environments
    min_batch_size: int = 256  # minimum number of steps per update
    gamma: float = 0.98  # discount factor
    initial_std: float = 0.25  # initial standard deviation of actions scaled to [-1, 1]
    learning_rate: float = 3e-3  # Adam learning rate of the actor
    critic_learning_rate: float = 1e-3  # Adam learning rate of the critic
    update_epochs: int = 4  # epochs of the critic per update
    num_minibatches: int = 4  # minibatches per epoch

    __slots__ = ("__dict__", "explicit_names")  # this and __new__ only serve resume, in resolve_args

    def __new__(cls, *_: Any, **kwargs: Any) -> Args:
        args: Any = super().__new__(cls)
        args.explicit_names = set(kwargs)  # all other settings come from the checkpoint
        return args


# ---- Algorithm ----


@torch.no_grad()
def collect_episodes(agent: Agent, envs: Sequence[gym.Env], logger: Logger) -> list[list[tuple]]:
    """Run one complete episode in each environment. An episode is a list of (obs, action, reward)."""
    episodes: dict[gym.Env, list[tuple]] = {env: [] for env in envs}
    obs = {env: env.reset(seed=random.getrandbits(32))[0] for env in envs}  # of the episodes that continue
    while obs:
        actions = agent.actor(agent.observe(np.array(list(obs.values())))).sample().cpu().numpy()  # a_t ~ pi(.|o_t)
        for env, action, env_action in zip(list(obs), actions, agent.actor.to_env_actions(actions), strict=True):
            next_obs, reward, terminated, truncated, info = env.step(env_action)
            logger.log_step(info)
            episodes[env].append((obs[env], action, reward))
            check_episode_length(env, len(episodes[env]))
            obs[env] = next_obs
            if terminated or truncated:
                del obs[env]
    return list(episodes.values())


def compute_returns(episode: list[tuple], args: Args) -> np.ndarray:
    returns = np.array([reward for _, _, reward in episode], dtype=float)
    for t in reversed(range(len(episode) - 1)):
        returns[t] += args.gamma * returns[t + 1]  # G_t = r_t + gamma * G_{t+1}
    return returns


def update_critic(agent: Agent, optimizer: optim.Adam, obs: Tensor, targets: Tensor, args: Args) -> dict[str, Tensor]:
    old_values = agent.value(obs).detach()
    for _ in range(args.update_epochs):
        for indices in torch.randperm(len(obs), device=args.device).tensor_split(args.num_minibatches):
            loss = ((agent.value(obs[indices]) - targets[indices]) ** 2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return {"value_loss": loss, "explained_variance": 1 - (targets - old_values).var() / (targets.var() + 1e-8)}


def update_agent(agent: Agent, optimizer: optim.Adam, episodes: list[list[tuple]], args: Args) -> dict[str, Tensor]:
    """Take one gradient ascent step on J, fit the critic, and return the scalars to log."""
    raw_obs = torch.tensor(np.array([obs for episode in episodes for obs, _, _ in episode]), device=args.device)
    actions = torch.tensor(np.array([action for episode in episodes for _, action, _ in episode]), device=args.device)
    returns = torch.tensor(np.concatenate([compute_returns(episode, args) for episode in episodes]), device=args.device)
    obs = agent.observe(raw_obs)
    agent.obs_stats.update(raw_obs)  # after observe: obs must be the input that the policy acted on
    # The critic fits targets of order 1 best. Their scale comes from the discounted sums of past rewards.
    running_returns = [compute_returns(episode[::-1], args) for episode in episodes]
    agent.return_stats.update(torch.tensor(np.concatenate(running_returns), device=args.device))
    targets = agent.return_stats.divide_by_std(returns).float()
    advantages = targets - agent.value(obs).detach()  # before update_critic: V must be independent of these actions
    policy = agent.actor(obs)
    loss = -(policy.log_prob(actions) * advantages).sum() / args.num_envs  # len(episodes) varies, and would add bias
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses = {"policy_loss": loss, "entropy": policy.entropy().mean()}
    return losses | update_critic(agent, optimizer, obs, targets, args)


def train(args: Args, agent_class: type[Agent] | None = None, callback: Callable | None = None) -> Agent:
    """Train, save and evaluate an agent. callback(agent, global_step) runs after each update."""
    with ExitStack() as stack:
        args, env, agent = initialize(args, agent_class, stack)
        optimizer = make_optimizer(agent)
        envs = [stack.enter_context(gym.wrappers.FlattenObservation(make_env(args))) for _ in range(args.num_envs)]
        logger = Logger(agent, optimizer, env, callback, stack)
        while logger.global_step < args.total_timesteps:
            lr_scale = 1 - logger.global_step / args.total_timesteps  # linear annealing
            optimizer.param_groups[0]["lr"] = lr_scale * args.learning_rate
            optimizer.param_groups[1]["lr"] = lr_scale * args.critic_learning_rate
            episodes: list[list[tuple]] = []
            while sum(map(len, episodes)) < args.min_batch_size:
                episodes += collect_episodes(agent, envs, logger)
            logger.log_update(update_agent(agent, optimizer, episodes, args))
        logger.log_evaluation(env)
    return agent


# ---- Networks ----


def build_mlp(input_size: int, output_size: int, args: Args, output_gain: float) -> nn.Sequential:
    width = args.hidden_size
    linear = [nn.Linear(input_size, width), nn.Linear(width, width), nn.Linear(width, output_size)]
    for layer in linear:  # a small output_gain starts the policy without a preference
        nn.init.orthogonal_(layer.weight, output_gain if layer is linear[2] else math.sqrt(2))
        nn.init.zeros_(layer.bias)
    return nn.Sequential(linear[0], nn.Tanh(), linear[1], nn.Tanh(), linear[2])


class Actor(nn.Module):
    def __init__(self, net: nn.Module, space: Any, args: Args) -> None:
        super().__init__()
        self.net = net
        self.space = space
        if isinstance(space, Box) and space.low.dtype.kind == "f":
            self.log_std = nn.Parameter(torch.full((flatdim(space),), math.log(args.initial_std)))
            is_bounded = np.maximum(-space.low, space.high, dtype=float) < 1e18  # finfo.max means unbounded
            self.action_scale = np.where(is_bounded, space.high / 2 - space.low / 2, 1)  # maps [-1, 1] to the bounds
            self.action_bias = np.where(is_bounded, space.low + self.action_scale, np.clip(0, space.low, space.high))
        elif not isinstance(space, Discrete):
            sys.exit(f"action_space must be Discrete or a Box of floats, got {space}")

    def forward(self, obs: Tensor) -> Distribution:
        """Return the policy pi(.|s). Sampling, log-probabilities and evaluation all use this one definition."""
        if isinstance(self.space, Discrete):
            return Categorical(logits=self.net(obs), validate_args=False)
        return Independent(Normal(self.net(obs), self.log_std.exp(), validate_args=False), 1, validate_args=False)

    def to_env_actions(self, actions: np.ndarray) -> Any:
        if isinstance(self.space, Discrete):
            return (actions + self.space.start).tolist()
        actions = actions.reshape(-1, *self.space.shape)
        actions = self.action_bias + self.action_scale * actions
        return actions.clip(self.space.low, self.space.high).astype(self.space.dtype)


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
        self.critic = build_mlp(flatdim(self.space), 1, args, output_gain=1.0)
        net = build_mlp(flatdim(self.space), flatdim(env.action_space), args, output_gain=0.01)
        self.actor = Actor(net, env.action_space, args)
        self.obs_stats = RunningMeanStd(flatdim(self.space))
        self.return_stats = RunningMeanStd(1)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs).squeeze(-1)

    def observe(self, flat_obs: np.ndarray | Tensor) -> Tensor:
        """Convert flattened observations to network inputs."""
        obs = torch.as_tensor(flat_obs, device=self.args.device)
        if not obs.isfinite().all():
            raise FloatingPointError("the environment returned an observation with NaN or infinity")
        return self.obs_stats.divide_by_std(obs.double() - self.obs_stats.mean).float().clamp(-10, 10)

    @torch.inference_mode()
    def act(self, observation: Any, greedy: bool = False) -> Any:
        """Return an element of the action space for one raw observation."""
        policy = self.actor(self.observe(np.array([flatten(self.space, observation)])))
        return self.actor.to_env_actions((policy.mode if greedy else policy.sample()).cpu().numpy())[0]

    @torch.inference_mode()
    def compute_fingerprint(self) -> list[float]:
        """Return the policy's outputs for fixed inputs. They differ if other code loads the same weights."""
        policy = self.actor(self.observe(torch.arange(8 * flatdim(self.space)).view(8, -1).sin()))
        actions = torch.full_like(policy.mode, 0.5)
        return np.append(policy.log_prob(actions).tolist(), self.actor.to_env_actions(actions.cpu().numpy())).tolist()


# ---- Infrastructure ----

POSITIVE_ARGS = {"total_timesteps", "torch_threads", "hidden_size", "num_envs", "initial_std", "learning_rate"}
POSITIVE_ARGS |= {"min_batch_size", "critic_learning_rate", "update_epochs", "num_minibatches"}
MAXIMA = {"eval_episodes": math.inf, "gamma": 1}  # of flags that may be 0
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
    critic = [parameter for name, parameter in agent.named_parameters() if name.startswith("critic.")]
    others = [parameter for name, parameter in agent.named_parameters() if not name.startswith("critic.")]
    return optim.Adam([{"params": others}, {"params": critic}], fused=True)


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
        for tag, value in scalars.items():
            self.writer.add_scalar(tag, value, self.global_step)
        self.progress.update(min(self.global_step, self.agent.args.total_timesteps) - self.progress.n)
        if self.global_step >= self.agent.args.total_timesteps or time.monotonic() - self.checkpoint_time > 15:
            self.save_checkpoint()
        if self.callback:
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
    if args.min_batch_size < max(2, args.num_minibatches):
        sys.exit(f"min_batch_size must be at least 2 and num_minibatches, got {args.min_batch_size}")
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
