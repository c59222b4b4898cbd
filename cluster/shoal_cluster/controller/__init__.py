"""The controller compares what is wanted with what runs, acts on the difference, and publishes the routing table.

`plan` makes every decision, and the modules beside it do the I/O. The controller is never on the request path.
If it is killed, it comes back from its checkpoint and adopts what is running.
"""
