"""Sequences, sessions and retries that are applied exactly once. No I/O.

Each model has one home, which runs on the primary of its ledger. Routers send it every step, session
call and keyed request. It orders steps, grants slots, batches for the instances, and commits each
result together with its key and the new state before anyone hears of it.
"""
