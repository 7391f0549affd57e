"""Problems that are small enough for exact answers. The lessons and the tests share them."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class Mdp(NamedTuple):
    """A Markov decision process that starts in state 0. A policy is an array of pi(a|s), indexed by [s, a]."""

    transitions: np.ndarray  # P(s'|s, a), indexed by [s, a, s']; all zeros where the action ends the episode
    rewards: np.ndarray  # indexed by [s, a]

    def compute_visits(self, policy: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        """Return the expected discounted number of visits from s to s': sum_t (gamma * P)^t = (I - gamma * P)^-1."""
        return np.linalg.inv(np.eye(len(policy)) - gamma * np.einsum("sa,sat->st", policy, self.transitions))

    def compute_values(self, policy: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        """Return V(s). The expected return J is V(0)."""
        return self.compute_visits(policy, gamma) @ (policy * self.rewards).sum(1)

    def compute_advantages(self, policy: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        """Return A(s, a) = Q(s, a) - V(s)."""
        values = self.compute_values(policy, gamma)
        return self.rewards + gamma * self.transitions @ values - values[:, None]

    def compute_occupancy(self, policy: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        """Return the expected discounted number of times that an episode takes action a in state s."""
        return self.compute_visits(policy, gamma)[0, :, None] * policy

    def compute_gradient(self, policy: np.ndarray, gamma: float = 1.0) -> np.ndarray:
        """Return dJ/dlogit(s, a) for a softmax table, by the policy gradient theorem."""
        return self.compute_occupancy(policy, gamma) * self.compute_advantages(policy, gamma)


# ---- The three-step MDP ----

# State 0 leads to 1 or 2, which lead to 3 or 4, where the episode ends. All probabilities are multiples of 1/4.
STATE_COUNT = 5
TRANSITIONS = np.zeros((STATE_COUNT, 2, STATE_COUNT))
TRANSITIONS[0, :, 1:3] = [[0.75, 0.25], [0.25, 0.75]]
TRANSITIONS[1:3, :, 3:5] = [[[0.5, 0.5], [0.25, 0.75]], [[0.25, 0.75], [0.75, 0.25]]]
REWARDS = np.array([[1.0, 2.0], [3.0, 1.5], [0.5, 2.5], [2.0, 4.0], [3.5, 1.0]])
POLICY = np.array([[0.75, 0.25], [0.25, 0.75], [0.5, 0.5], [0.75, 0.25], [0.25, 0.75]])
THREE_STEP_MDP = Mdp(TRANSITIONS, REWARDS)


def enumerate_episodes() -> Iterator[tuple[tuple[int, ...], tuple[int, ...], float]]:
    """Yield (states, actions, probability under POLICY) for all 32 episodes."""
    for states in itertools.product([0], [1, 2], [3, 4]):
        for actions in itertools.product([0, 1], repeat=3):
            probability = POLICY[states, actions].prod() * TRANSITIONS[states[:2], actions[:2], states[1:]].prod()
            yield states, actions, probability


STATES, ACTIONS, PROBABILITIES = map(np.array, zip(*enumerate_episodes(), strict=True))  # one row per episode


def compute_moments(estimates: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the exact mean of one gradient estimate per episode, and its variance summed over the parameters."""
    mean = np.average(estimates, axis=0, weights=PROBABILITIES)
    return mean, np.average((estimates - mean) ** 2, axis=0, weights=PROBABILITIES).sum()


def estimate_gradients(weights: np.ndarray) -> np.ndarray:
    """Return sum_t grad log pi(a_t|s_t) * weights[episode, t] for each episode, with respect to the table of logits."""
    scores = np.eye(2)[ACTIONS] - POLICY[STATES]  # the gradient of log softmax, in the row of s_t
    return np.einsum("ets,eta,et->esa", np.eye(STATE_COUNT)[STATES], scores, weights)


class ThreeStepEnv(gym.Env):
    observation_space = gym.spaces.Discrete(STATE_COUNT)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.state = 0
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        reward = REWARDS[self.state, action]
        terminated = not TRANSITIONS[self.state, action].any()
        if not terminated:
            self.state = self.np_random.choice(STATE_COUNT, p=TRANSITIONS[self.state, action])
        return self.state, reward, terminated, False, {}


# ---- The short corridor: example 13.1 of Sutton and Barto, Reinforcement Learning: An Introduction (2018) ----

GOAL = 3
NEXT_POSITIONS = [[0, 1], [2, 0], [1, GOAL]]  # after left (0) and right (1); position 1 reverses the actions
CORRIDOR_MDP = Mdp(np.eye(GOAL + 1)[NEXT_POSITIONS, :GOAL], np.full((GOAL, 2), -1.0))


def make_corridor_policy(right_probability: float) -> np.ndarray:
    """The agent cannot observe its position, so every position has the same action probabilities."""
    return np.tile([1 - right_probability, right_probability], (GOAL, 1))


def compute_corridor_return(right_probability: float) -> float:
    return CORRIDOR_MDP.compute_values(make_corridor_policy(right_probability))[0]


class ShortCorridor(gym.Env):
    """Three positions with the same observation, and the reward -1 for each step until the goal."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        reward = CORRIDOR_MDP.rewards[self.position, action]
        self.position = NEXT_POSITIONS[self.position][action]
        return 0, reward, self.position == GOAL, False, {}
