"""The factors of a screen: their notation and validation."""

from typing import NamedTuple

from sweep_lib.flags import Flags, get_flag_name, get_setting_name, parse_flags

RESERVED_SETTINGS = ("env-id", "seed", "run-dir", "resume")


class Factor(NamedTuple):
    """The flags of two levels. The factor's effect is the score at the second minus the score at the first."""

    first: Flags
    second: Flags


def parse_factor(text: str) -> Factor:
    """Parse "gamma=0.98,0.995", a switch such as "tanh", or "FLAGS vs FLAGS", where FLAGS may be "defaults"."""
    flags = parse_flags(text)
    if flags.count("--vs") == 1:
        index = flags.index("--vs")
        levels = [tuple(flag for flag in side if flag != "--defaults") for side in (flags[:index], flags[index + 1 :])]
    elif len(flags) == 1 and "=" not in flags[0]:
        name = get_flag_name(flags[0])
        levels = [(f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}",), (f"--{name}",)]
    elif len(flags) == 1 and len(values := flags[0].partition("=")[2].split(",")) == 2 and all(values):
        levels = [(f"--{get_flag_name(flags[0])}={value}",) for value in values]
    else:
        raise SystemExit(f'A factor must have the form "NAME=A,B", "SWITCH" or "FLAGS vs FLAGS", got {text!r}')
    if set(levels[0]) == set(levels[1]):
        raise SystemExit(f"The two levels of the factor {text!r} are equal")
    return Factor(*levels)


def parse_factors(texts: tuple[str, ...], shared_flags: Flags) -> list[Factor]:
    """Each setting may have one source only, or the later flag would silently cancel the earlier one."""
    sources = dict.fromkeys(map(get_setting_name, shared_flags), "--flags")
    sources |= dict.fromkeys(RESERVED_SETTINGS, "the sweep")
    factors = [parse_factor(text) for text in texts]
    for text, factor in zip(texts, factors, strict=True):
        for name in dict.fromkeys(map(get_setting_name, factor.first + factor.second)):
            if name in sources:
                raise SystemExit(f"--{name} is set by both {sources[name]} and the factor {text!r}")
            sources[name] = f"the factor {text!r}"
    return factors
