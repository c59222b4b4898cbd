"""Keeps a model's ledger on two stores, and finds it a new pair when one fails. No I/O.

The promise: what was answered survives the loss of any one store, and at most one store can answer.

1. A view names a primary and a backup. The view of each epoch is settled by put-if-absent.
2. The primary answers only once the backup has acknowledged every change made before the answer.
3. Whoever holds a whole copy and misses its partner first seals itself: it never again acknowledges, or
   heeds an acknowledgement, in that view. By rule 2 this silences the view, without trusting any clock.
4. It then installs its copy on a new partner and proposes the next epoch. By rule 2 either copy holds
   all that was answered, so it does not matter who wins.

Timeouts decide only when to try. A wrong suspicion costs a copy, never a step.
"""
