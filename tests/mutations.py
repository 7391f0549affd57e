"""Classic mistakes, as edits to the scripts. run_mutation_tests.py checks that a test fails for each."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
GRADIENTS, TARGETS, NATURAL, PPO, DDPG = "exact_gradients", "exact_targets", "exact_natural", "exact_ppo", "exact_ddpg"


class Mutation(NamedTuple):
    script: str
    original: str
    replacement: str
    tests: str  # the test file that must fail


def apply_mutation(mutation):
    source = (ROOT / f"{mutation.script}.py").read_text()
    count = source.count(mutation.original)
    assert count == 1, f"{mutation.script}.py holds {mutation.original!r} {count} times, expected once"
    return source.replace(mutation.original, mutation.replacement)


MUTATIONS = {
    "reward-to-go off by one": Mutation(
        "reinforce", "    return returns  #", "    return returns - [step[2] for step in episode]  #", GRADIENTS
    ),
    "reward-to-go summed forwards": Mutation(
        "reinforce", "reversed(range(len(episode) - 1))", "range(len(episode) - 1)", TARGETS
    ),
    "sum of log-probs times sum of returns": Mutation(
        "reinforce", ") * returns).sum()", ").sum() * returns.sum())", GRADIENTS
    ),
    "mean over steps, not episodes": Mutation("reinforce", ".sum() / len(episodes)", ".mean()", GRADIENTS),
    "gamma^t off by one": Mutation("reinforce", "np.arange(len(returns))", "(1 + np.arange(len(returns)))", GRADIENTS),
    "actor's gradients never cleared": Mutation("reinforce", "    optimizer.zero_grad()\n", "", TARGETS),
    "critic's gradients never cleared": Mutation("npg", "            optimizer.zero_grad()\n", "", TARGETS),
    "advantage as the baseline": Mutation("reinforce_baseline", "= targets - agent.value", "= agent.value", GRADIENTS),
    "baseline fitted first": Mutation(
        "reinforce_baseline",
        "    advantages =",
        "    update_critic(agent, optimizer, obs, targets, args)\n    advantages =",
        TARGETS,
    ),
    "dropped terminal mask": Mutation("actor_critic", " * ~rollout.terminated", "", TARGETS),
    "time limit as termination": Mutation("actor_critic", "~rollout.terminated", "~rollout.done", TARGETS),
    "GAE across a time limit": Mutation("actor_critic", "rollout.done.view", "rollout.terminated.view", TARGETS),
    "GAE without gamma": Mutation("actor_critic", "args.gamma * args.gae_lambda", "args.gae_lambda", TARGETS),
    "target from normalized advantages": Mutation(
        "actor_critic", "values + advantages ", "values + advantages / advantages.std() ", TARGETS
    ),
    "advantages not centered": Mutation("actor_critic", "(advantages - advantages.mean())", "advantages", TARGETS),
    "values broadcast against targets": Mutation(
        "actor_critic", "(agent.value(obs[indices]) -", "(agent.critic(obs[indices]) -", TARGETS
    ),
    "undamped Fisher matrix": Mutation("npg", " + damping * v", "", NATURAL),
    "step sized without the 2": Mutation(
        "npg", "2 * args.target_kl / curvature", "args.target_kl / curvature", NATURAL
    ),
    "steepest descent for conjugate gradient": Mutation(
        "npg", "residual + residual @ residual / error * direction", "residual", NATURAL
    ),
    "no restore after a failed line search": Mutation("trpo", " + [0.0]:", ":", NATURAL),
    "line search ignores the KL": Mutation("trpo", "kl <= args.target_kl and ", "", NATURAL),
    "line search ignores the surrogate": Mutation("trpo", " and new_objective > objective", "", NATURAL),
    "KL reversed": Mutation(
        "trpo", "compute_mean_kl(old_policy, policy)", "compute_mean_kl(policy, old_policy)", NATURAL
    ),
    "KL limit not annealed": Mutation("trpo", "lr_scale * args.target_kl", "args.target_kl", PPO),
    "clip without the minimum": Mutation("ppo", "torch.min(ratio * advantages, ratio.clamp", "(ratio.clamp", PPO),
    "old log-probs refreshed each step": Mutation(
        "ppo", "- old_log_probs[indices]", "- policy.log_prob(rollout.actions[indices]).detach()", PPO
    ),
    "entropy bonus with the wrong sign": Mutation("ppo", "- args.ent_coef", "+ args.ent_coef", PPO),
    "value clip with the minimum": Mutation("ppo", "torch.max(errors", "torch.min(errors", PPO),
    "variance used as the standard deviation": Mutation(
        "ppo", "self.log_std.exp()", "self.log_std.exp() ** 2", TARGETS
    ),
    "statistics updated before the update's inputs": Mutation(
        "ppo",
        "    obs = agent.observe(raw_obs)",
        "    agent.obs_stats.update(raw_obs)\n    obs = agent.observe(raw_obs)",
        TARGETS,
    ),
    "running return never cleared": Mutation("ppo", "running_returns * ~done", "running_returns", TARGETS),
    "next value from the next episode": Mutation("ppo", "rollout.done.clone()", "rollout.terminated & False", TARGETS),
    "the clipped action stored": Mutation(
        "ppo", "append((obs, actions,", "append((obs, actions.clip(-1, 1),", "environments"
    ),
    "observations not copied": Mutation(
        "ppo", "gym.wrappers.FlattenObservation(make_env(args))", "make_env(args)", "environments"
    ),
    "bootstrap from the reset observation": Mutation("ppo", 'info.get("final_obs", row)', "row", "environments"),
    "one seed for all environments": Mutation(
        "ppo", "[random.getrandbits(32) for _ in group.envs]", "[1 for _ in group.envs]", "environments"
    ),
    "the optimizer's moments not restored": Mutation("ppo", 'checkpoint["optimizer"]["state"]', "{}", "checkpointing"),
    "a floor under the standard deviation": Mutation(
        "ppo", "values / self.std,", "values / self.std.clamp(min=1e-4),", "units"
    ),
    "Q target from the online critic": Mutation("ddpg", "agent.target_critic(batch", "agent.critic(batch", DDPG),
    "the actor's loss trains the critic": Mutation("ddpg", 'inputs=optimizer.param_groups[0]["params"]', "", DDPG),
    "tau reversed": Mutation("ddpg", "lerp_(parameter, tau)", "lerp_(parameter, 1 - tau)", DDPG),
    "n-step sum across episodes": Mutation("ddpg", "~self.done[t, env]", "~self.terminated[t, env]", TARGETS),
    "sign flipped in reinforce": Mutation("reinforce", "loss = -(policy", "loss = (policy", "learning"),
    "sign flipped in reinforce_baseline": Mutation(
        "reinforce_baseline", "loss = -(policy", "loss = (policy", "learning"
    ),
    "sign flipped in actor_critic": Mutation("actor_critic", "loss = -(policy", "loss = (policy", "learning"),
    "sign flipped in npg": Mutation("npg", "old_parameters + step", "old_parameters - step", "learning"),
    "sign flipped in trpo": Mutation(
        "trpo", "rollout.actions, advantages, args", "rollout.actions, -advantages, args", "learning"
    ),
    "sign flipped in ppo": Mutation("ppo", "return -torch.min", "return torch.min", "learning"),
    "sign flipped in ppo_no_tricks": Mutation("ppo_no_tricks", "return -torch.min", "return torch.min", "learning"),
    "sign flipped in ddpg": Mutation("ddpg", "loss = -agent.critic", "loss = agent.critic", "learning"),
}
