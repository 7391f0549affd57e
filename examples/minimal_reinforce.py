"""The first program: REINFORCE learns CartPole.

    grad J = mean over episodes of  sum_t grad log pi(a_t|s_t) * G_t,    G_t = r_t + gamma * G_{t+1}

Usage: python examples/minimal_reinforce.py
"""

import gymnasium as gym
import torch
from torch import Tensor, nn

GAMMA = 0.99  # discount factor
EPISODE_COUNT = 256  # per update; they run in parallel


def collect_episodes(envs: gym.vector.VectorEnv, policy: nn.Module) -> tuple[Tensor, Tensor]:
    """Run one episode in each environment. Return log pi(a_t|s_t) and r_t, indexed by [t, episode]."""
    log_probs, rewards = [], []
    obs, _ = envs.reset()
    is_running = torch.ones(envs.num_envs, dtype=torch.bool)
    while is_running.any():
        distribution = torch.distributions.Categorical(logits=policy(torch.tensor(obs)))
        actions = distribution.sample()
        obs, reward, terminated, truncated, _ = envs.step(actions.numpy())
        log_probs.append(distribution.log_prob(actions))
        rewards.append(torch.tensor(reward) * is_running)  # steps after an episode's end have no reward, so no gradient
        is_running = is_running & ~torch.tensor(terminated | truncated)
    return torch.stack(log_probs), torch.stack(rewards)


def compute_returns(rewards: Tensor) -> Tensor:
    returns = rewards.clone()
    for t in reversed(range(len(returns) - 1)):
        returns[t] += GAMMA * returns[t + 1]
    return returns


def train(seed: int) -> None:
    torch.manual_seed(seed)
    envs = gym.make_vec("CartPole-v1", EPISODE_COUNT)
    envs.reset(seed=seed)
    policy = nn.Linear(4, 2)  # from two positions and two velocities to the logits of pushing left and right
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.1)
    for update in range(1, 201):
        log_probs, rewards = collect_episodes(envs, policy)
        mean_return = rewards.sum(0).mean()
        print(f"update {update}: mean return {mean_return:.1f}")
        if mean_return >= 475:  # Gymnasium's threshold for solving the task; the maximum is 500
            break
        loss = -(log_probs * compute_returns(rewards)).sum(0).mean()  # its gradient is -grad J
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    torch.set_num_threads(1)  # more threads only slow down tensors this small
    train(seed=1)
