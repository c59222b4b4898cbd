"""Checks Shoal on the oldest and the newest releases that it accepts. `make compat` runs it."""
