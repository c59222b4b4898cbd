"""Sequences and retries that are applied exactly once. This package does no I/O.

An instance owns a sequence under a token, and the journal records which token is current. These rules keep a step from
being lost or applied twice:

- No final answer leaves an instance before the journal has accepted the step under the instance's token. A claim
  changes the token, so a former owner cannot answer, whatever its clock says.
- A step's key and answer are written together with its effect. A step that may have been sent before is looked up by
  its key before it runs.
- Each write names the position that it follows. A journal that is behind has rolled back, and ends the sequence.
- A router sends a sequence's next step only once the last is answered, so a resend cannot overtake.
"""
