"""Small environments with known answers."""

import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def register_env(cls):
    gym.register(f"toy/{cls.__name__}-v0", cls, disable_env_checker=True)
    return cls


OBSERVATIONS = {
    "vector": spaces.Box(-1, 1, (3,)),
    "scalar": spaces.Box(-1, 1, ()),
    "image": spaces.Box(0, 255, (4, 4, 3), np.uint8),
    "uint16": spaces.Box(0, 60000, (2,), np.uint16),
    "float16": spaces.Box(-1, 1, (2,), np.float16),
    "bool": spaces.Box(0, 1, (2,), np.bool_),
    "discrete": spaces.Discrete(5, start=2),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
    "dict": spaces.Dict(position=spaces.Box(-1, 1, (2, 2)), item=spaces.Discrete(2)),
}
UNSUPPORTED_OBSERVATIONS = {
    "sequence": spaces.Sequence(spaces.Discrete(2)),
    "custom": spaces.Dict(mission=spaces.Space()),
}
ACTIONS = {
    "vector": spaces.Box(-1, 1, (2,)),
    "scalar": spaces.Box(-1, 1, ()),
    "matrix": spaces.Box(-0.3, 0.7, (2, 3), np.float64),
    "uneven": spaces.Box(np.float32([0, -0.01]), np.float32([10, 0.01])),
    "unbounded": spaces.Box(np.float32([-np.inf, 5]), np.float32([np.inf, np.inf])),
    "finfo": spaces.Box(np.float32([-3.4028234e38, 5]), np.float32([3.4028234e38, 3.4028234e38])),
    "discrete": spaces.Discrete(3, start=-1),
    "integers": spaces.Box(-1, 1, (2,), np.int64),
    "multi": spaces.MultiDiscrete([2, 3]),
}


RECEIVED_ACTIONS = []


@register_env
class Spaces(gym.Env):
    """Samples its observation space, which all instances share. Checks each action, records it, and overwrites it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, observations="vector", actions="vector", render_mode=None, is_seeded=True):
        self.observation_space = (OBSERVATIONS | UNSUPPORTED_OBSERVATIONS)[observations]
        self.action_space = ACTIONS[actions]
        self.render_mode, self.is_seeded, self.step_count = render_mode, is_seeded, 0
        RECEIVED_ACTIONS.clear()

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.is_seeded:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        self.step_count += 1
        RECEIVED_ACTIONS.append(np.copy(action))
        reward = np.float32(np.sum(action) + (0 if self.is_seeded else np.sum(self.action_space.sample())))
        if isinstance(action, np.ndarray):
            action[...] = 77
        return self.observation_space.sample(), reward, np.False_, np.False_, {}

    def render(self):
        return np.full((8, 8, 3), 10 * self.step_count, np.uint8)


@register_env
class Counter(gym.Env):
    """Observes its step count, always in the same array. `fault` happens at step `at`, counted across episodes."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=None, reward=1.0, fault=None, at=0, size=1):
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.length, self.reward, self.fault, self.at = length, reward, fault, at
        self.obs, self.total = np.zeros(size), 0

    def reset(self, *, seed=None, options=None):
        self.obs[:] = np.nan if self.fault == "nan start" and self.total == self.at else 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        self.total += 1
        fault = self.fault if self.total == self.at else None
        if fault == "error":
            raise ZeroDivisionError("a bug in the environment")
        obs = {"nan obs": self.obs * np.nan, "inf obs": self.obs * np.inf, "large obs": self.obs * 1e3}.get(
            fault, self.obs
        )
        reward = {"nan reward": np.nan, "inf reward": -np.inf, "large reward": 1e4}.get(fault, self.reward)
        return obs, reward, self.obs[0] == self.length, False, {}


@register_env
class Aim(gym.Env):
    """One step: match a target in each dimension. The features may include a constant and one that is about 1e6."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, actions="vector", offset=0.0):
        self.action_space, self.offset = ACTIONS[actions], offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.np_random.uniform(-0.8, 0.8, 2)
        self.obs = np.array([self.target[0], self.target[1] + self.offset, 3.0])
        return self.obs, {}

    def step(self, action):
        low, high = self.action_space.low, self.action_space.high
        error = 2 * (action - low) / (high - low) - 1 - self.target
        return self.obs, -error @ error, True, False, {}


@register_env
class Tracking(gym.Env):
    """The reward is -(action - target)^2 in any units, at every `reward_period`-th step. Action 0 averages -1/3."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, obs_scale=1.0, obs_offset=0.0, reward_scale=1.0, reward_offset=0.0, length=5, reward_period=1):
        vars(self).update(obs_scale=obs_scale, obs_offset=obs_offset, length=length)
        vars(self).update(reward_scale=reward_scale, reward_offset=reward_offset, reward_period=reward_period)

    def encode_obs(self, target, is_rewarded=True):
        return self.obs_offset + self.obs_scale * np.array([target, is_rewarded])

    def sample_obs(self):
        self.target = self.np_random.uniform(-1, 1)
        self.is_rewarded = (self.length - 1 - self.step_count) % self.reward_period == 0
        return self.encode_obs(self.target, self.is_rewarded)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_obs(), {}

    def step(self, action):
        reward = self.reward_scale * (self.reward_offset - (float(action[0]) - self.target) ** 2) * self.is_rewarded
        self.step_count += 1
        return self.sample_obs(), reward, self.step_count == self.length, False, {}


@register_env
class FinalReward(gym.Env):
    """Only the last of `length` steps has a reward, `base` + action. The observation is 1 before that step."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=200, base=2):
        self.length, self.base = length, base

    def reset(self, *, seed=None, options=None):
        self.remaining_steps = self.length
        return np.float32([self.remaining_steps == 1]), {}

    def step(self, action):
        self.remaining_steps -= 1
        terminated = self.remaining_steps == 0
        return np.float32([self.remaining_steps == 1]), terminated * (self.base + action), terminated, False, {}


@register_env
class GlobalRandom(Counter):
    """Draws from NumPy's global generator, and passes its seed to a RandomState as dm_control does."""

    def reset(self, *, seed=None, options=None):
        np.random.RandomState(seed)
        return super().reset()

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return obs, np.random.rand(), terminated, truncated, info


@register_env
class AwkwardInfo(Counter):
    """Reuses one info, whose values have unequal shapes and the key "episode". Every second episode is a success."""

    def __init__(self):
        super().__init__(length=4)
        self.info = {"episode": "the environment's own"}

    def step(self, action):
        *results, _ = super().step(action)
        self.info.update(contacts=np.zeros(np.random.randint(5)), is_success=np.bool_(self.total % 8 == 0))
        return *results, self.info


@register_env
class ExternalSimulator(Counter):
    """Owns a child process, listed in pids.txt, that only close ends early."""

    def __init__(self, close_seconds=0, length=4):
        super().__init__(length=length)
        self.close_seconds = close_seconds
        self.process = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(30)"])
        with open("pids.txt", "a") as file:
            print(self.process.pid, file=file)

    def step(self, action):
        if self.total == 50:
            Path("started").touch()
        return super().step(action)

    def close(self):
        Path("closing").touch()
        time.sleep(self.close_seconds)
        self.process.kill()
        self.process.wait()


class ObservationNoise(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Draws from NumPy's global generator, and records the threads that call it."""

    threads = set()

    def __init__(self, env):
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)

    def observation(self, obs):
        self.threads.add(threading.current_thread())
        return obs + np.random.normal(0, 0.01, obs.shape)


def make_unstable_cheetah():
    env = gym.make("HalfCheetah-v5").unwrapped
    env.model.opt.timestep = 0.2
    return env


def make_scaled_pendulum(reward_scale):
    return gym.wrappers.TransformReward(gym.make("Pendulum-v1").unwrapped, lambda reward: reward_scale * reward)


gym.register("toy/WrappedHopper-v0", lambda: ObservationNoise(gym.make("Hopper-v5")))
gym.register(
    "toy/NoisyHopper-v0", gym.spec("Hopper-v5").entry_point, additional_wrappers=(ObservationNoise.wrapper_spec(),)
)
gym.register("toy/UnstableCheetah-v0", make_unstable_cheetah)
gym.register("toy/ScaledPendulum-v0", make_scaled_pendulum, max_episode_steps=200)


@register_env
class LinearQuadratic(gym.Env):
    """x' = A x + B u, at the cost x.x + R u^2."""

    A, B, R = np.array([[0.9, 0.4], [0.0, 0.8]]), np.array([0.0, 0.5]), 0.5
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 2)
        return self.x, {}

    def step(self, action):
        cost = self.x @ self.x + self.R * action[0] ** 2
        self.x = self.A @ self.x + self.B * action[0]
        return self.x, -cost, False, False, {}
