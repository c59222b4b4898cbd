"""Sequences, sessions and retries that are applied exactly once. This package does no I/O.

Each model has one home, which runs on the primary store of its ledger. Routers send it every step, session call and
keyed request. It orders steps, assigns slots, forms batches for the instances, and commits each result together with
its key and the new state before it answers.
"""
