"""Decides which requests run next, in which batch and on which instance.

These classes do no I/O and read no clock. They are given events and the current time, as `now`.
"""
