import argparse
import multiprocessing
import sys

from tests.simulation.world import World, failure_of

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("--schedules", type=int, default=20_000)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--processes", type=int)
parser.add_argument("--seed", type=int, help="run only this schedule, and print its events")
options = parser.parse_args()

if options.seed is not None:
    World(options.seed, print).run()
else:
    failed, seeds = 0, range(options.first, options.first + options.schedules)
    with multiprocessing.get_context("fork").Pool(options.processes) as pool:
        for failure in filter(None, pool.imap_unordered(failure_of, seeds, 10)):
            failed += 1
            print(failure, flush=True)
    print(f"{options.schedules:,} schedules, {failed} failed")
    sys.exit(bool(failed))
