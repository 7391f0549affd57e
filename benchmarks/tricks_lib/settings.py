"""The settings and scores of Engstrom et al. (2020), in our flags, and the ablations of ppo.py's switches."""

from pathlib import Path
from typing import NamedTuple

from sweep_lib.flags import Flags, get_setting_name, parse_flags

ENV_IDS = ("Walker2d-v4", "Hopper-v4", "Humanoid-v4")
PUBLISHED = {  # mean and 95% interval, on the v2 tasks
    "PPO": ((3292, 3157, 3426), (2513, 2391, 2632), (806, 785, 827)),
    "PPO-M": ((2735, 2602, 2866), (2142, 2008, 2279), (674, 656, 695)),
    "TRPO": ((2791, 2709, 2873), (2043, 1948, 2136), (586, 576, 596)),
    "TRPO+": ((3050, 2976, 3126), (2466, 2381, 2549), (1030, 979, 1083)),
}

SHARED = (
    "total-timesteps=999424 hidden-size=64 num-envs=8 num-steps=256 num-minibatches=32 update-epochs=10 "
    "gamma=0.99 gae-lambda=0.95 clip-coef=0.2"
)
INITIAL_STDS = (1, 1, 2.5)  # 1 in the environment's units: Humanoid's actions end at 0.4
PPO = "no-squash-actions no-layer-norm-critic no-recompute-advantages no-clip-grad"
TRPO = "no-squash-actions no-layer-norm-critic no-anneal-lr fisher-fraction=0.1 damping=0.1 cg-steps=10"
TWO_TRICKS_LEFT = "no-clip-vloss no-norm-reward no-ortho-init no-clip-reward no-clip-obs"  # normalisation and tanh
PPO_M_RATES = (
    "learning-rate=1e-4 critic-learning-rate=2e-4",
    "learning-rate=1.7e-4 critic-learning-rate=4e-4",
    "learning-rate=9e-5 critic-learning-rate=4e-4",
)
ROWS = {  # script, flags for all environments, and flags for each
    "PPO": (
        "ppo.py",
        PPO,
        (
            "learning-rate=4e-4 critic-learning-rate=3e-4",
            "learning-rate=3e-4 critic-learning-rate=2.5e-4 no-clip-vloss",
            "learning-rate=1.5e-4 critic-learning-rate=1e-4",
        ),
    ),
    "PPO-M": ("ppo.py", f"{PPO} {TWO_TRICKS_LEFT} no-anneal-lr", PPO_M_RATES),
    "TRPO": (
        "trpo.py",
        f"{TRPO} {TWO_TRICKS_LEFT} no-clip-grad",
        ("target-kl=0.04 learning-rate=3e-4", "target-kl=0.13 learning-rate=2e-4", "target-kl=0.07 learning-rate=3e-4"),
    ),
    "TRPO+": (
        "trpo.py",
        TRPO,
        (
            "target-kl=0.07 learning-rate=1e-4 max-grad-norm=1 no-clip-vloss",
            "target-kl=0.04 learning-rate=2e-4 max-grad-norm=1 no-clip-vloss",
            "target-kl=0.1 learning-rate=5e-5 max-grad-norm=0.5 no-ortho-init gae-lambda=0.85",
        ),
    ),
    "no tricks": ("ppo_no_tricks.py", "", PPO_M_RATES),
}

TRICKS = "clip-vloss norm-reward ortho-init anneal-lr clip-reward norm-obs clip-obs tanh clip-grad"
ALL_SWITCHES = f"{TRICKS} squash-actions layer-norm-critic recompute-advantages"
BASE_FLAGS = {  # what a row has unless its flags say otherwise, so that it does not depend on a script's defaults
    "ppo.py": f"{ALL_SWITCHES} vf-coef=0.5 ent-coef=0",
    "trpo.py": f"{TRICKS} line-search-steps=10",
    "ppo_no_tricks.py": "vf-coef=0.5 ent-coef=0",
}


class CellSettings(NamedTuple):
    script: Path
    base_flags: str
    own_flags: str  # version 0.1.0 passed only these, because its defaults were the base flags
    seeds: range

    def get_flags(self) -> Flags:
        by_setting = {get_setting_name(flag): flag for flag in parse_flags(f"{self.base_flags} {self.own_flags}")}
        return tuple(by_setting.values())


type Plan = dict[tuple[str, str], CellSettings]  # by row and environment

REPRODUCTION: Plan = {
    (row, env_id): CellSettings(
        Path(script), BASE_FLAGS[script], f"{SHARED} initial-std={std} {flags} {env_flags}", range(1, 9)
    )
    for row, (script, flags, flags_by_env) in ROWS.items()
    for env_id, std, env_flags in zip(ENV_IDS, INITIAL_STDS, flags_by_env, strict=True)
}

ABLATED_ENV_IDS = ENV_IDS[:2]
BASELINE_ROW = "all switches on"
SWITCHES = [f"no-{switch}" for switch in ALL_SWITCHES.split()]
ABLATIONS: Plan = {
    (row, env_id): CellSettings(Path("ppo.py"), ALL_SWITCHES, "" if row == BASELINE_ROW else row, range(31, 36))
    for row in (BASELINE_ROW, *SWITCHES)
    for env_id in ABLATED_ENV_IDS
}
STUDY = REPRODUCTION | ABLATIONS
