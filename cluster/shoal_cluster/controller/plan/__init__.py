"""The controller's decisions. They do no I/O and read no clock: events and `now` go in, and actions come out."""
