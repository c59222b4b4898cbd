"""Keeps a model's ledger on two stores, and finds it a new pair when one fails. This package does no I/O.

The promise: what was answered survives the loss of any one store, and at most one store can answer.

1. A view names a primary and a backup. The view of each epoch is settled by put-if-absent.
2. The primary answers only once the backup has acknowledged every change made before the answer.
3. A member that holds a complete copy and loses contact with its partner first seals itself: it never again sends
   or accepts an acknowledgement in that view. By rule 2 the view can then answer nothing, whatever the clocks say.
4. It then installs its copy on a new partner and proposes the next epoch. By rule 2 either copy holds
   all that was answered, so it does not matter who wins.

Timeouts decide only when a failover is tried. A needless failover copies the ledger, but never loses a step.
"""
