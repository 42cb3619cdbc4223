"""Gives every parser damaged input, and then each of its texts made very long. It exits with 1 at a fault.

Run it from the checkout: .venv/bin/python -m benchmarks.fuzz [--seconds 5] [--seed 0] [PARSER ...]
A fault is any exception but the parser's own, or an input that takes more than a second of CPU time.
"""

import argparse
import copy
import random
import re
import signal
import sys
import time
import traceback
from collections import Counter

from tests.support.damage import damaged, places
from tests.support.parsers import PARSERS

MOST_SECONDS = 1
LONG = 50_000
"""In characters: enough for a pattern that takes quadratic time to need several seconds."""


class TooSlow(BaseException):
    pass


def interrupt(*_):
    raise TooSlow


def lengthened(sample, chance):
    """A few words of one text, repeated."""
    holder = [copy.deepcopy(sample)]
    parent, key = chance.choice([(p, key) for p, key in places(holder) if isinstance(p[key], str) and p[key]])
    tokens = re.findall(r"\w+|\W", parent[key])
    start = chance.randrange(len(tokens))
    part = "".join(tokens[start : start + chance.randint(1, 4)]) + chance.choice(("", "", " ", "-", ":1"))
    rest = "".join(tokens[start:]) if chance.randint(0, 1) else "!"
    parent[key] = "".join(tokens[:start]) + part * (LONG // len(part)) + rest
    return holder[0]


def fuzz(parser, make, seconds, chance, faults):
    counts, slowest, end = Counter(), 0, time.process_time() + seconds
    while (started := time.process_time()) < end:
        value = make(chance.choice(parser.samples), chance)
        try:
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            counts["read" if parser.survives(value) else "refused"] += 1
        except (Exception, TooSlow) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((each for each in frames[::-1] if "gpu_spawner" in each.filename), frames[-1])
            where = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
            faults.setdefault(where, (str(error)[:100], value))
            counts["faults"] += 1
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        slowest = max(slowest, time.process_time() - started)
    return counts, slowest


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parsers", nargs="*", metavar="PARSER", help=", ".join(PARSERS))
    options.add_argument("--seconds", type=float, default=5, help="of damaged input for each parser")
    options.add_argument("--seed", type=int, default=0)
    arguments = options.parse_args()
    signal.signal(signal.SIGPROF, interrupt)
    faults, total = {}, 0
    print(f"{'PARSER':26}{'READ':>8}{'REFUSED':>9}{'LONG':>7}{'FAULTS':>8}{'SLOWEST':>10}")
    for name in arguments.parsers or PARSERS:
        parser, chance = PARSERS[name], random.Random(f"{name} {arguments.seed}")
        short, slow = fuzz(parser, damaged, arguments.seconds, chance, faults)
        long, slower = fuzz(parser, lengthened, arguments.seconds / 3, chance, faults)
        total += short.total() + long.total()
        print(
            f"{name:26}{short['read']:8}{short['refused']:9}{long.total():7}"
            f"{(short + long)['faults']:8}{max(slow, slower) * 1000:7.0f} ms",
            flush=True,
        )
    print(f"{total:,} inputs, and {len(faults)} kinds of fault")
    for where, (message, value) in faults.items():
        print(f"\n{where}: {message!a}\n  {ascii(value)[:3000]}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
