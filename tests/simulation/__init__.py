"""The real classes of the exactly-once protocol, on a simulated network and clock.

`python -m tests.simulation --schedules 100000` runs many schedules, and `--seed N` replays one.
"""
