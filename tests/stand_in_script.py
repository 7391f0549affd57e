"""A script with the interface that the sweep uses, which starts in a fraction of the time of a real one.

The return is SCALE * seed * step, or with --bonus, seed % 3 + bonus. It fails if broken_seed.txt has its seed.
"""

import json
import sys
from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from local_module import SCALE
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

parser = ArgumentParser()
for name in ("--env-id", "--run-dir"):
    parser.add_argument(name)
for name in ("--seed", "--bonus", "--width", "--depth"):
    parser.add_argument(name, type=int)
parser.add_argument("--tanh", action=BooleanOptionalAction)
args = parser.parse_args()

with open("calls.txt", "a") as file:
    print(args.seed, file=file)
if str(args.seed) == Path("broken_seed.txt").read_text():
    sys.exit("it broke")
Path(args.run_dir, "settings.json").write_text(json.dumps({"total_timesteps": 100}))
with open(Path(args.run_dir, "events.out.tfevents.0"), "wb") as file:
    for step in range(1, 101):
        episodic_return = SCALE * args.seed * step if args.bonus is None else args.seed % 3 + args.bonus
        value = {"tag": "charts/episodic_return", "simple_value": episodic_return}
        RecordWriter(file).write(Event(step=step, wall_time=step, summary={"value": [value]}).SerializeToString())
