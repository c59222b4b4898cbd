"""The APIs that clients call. Each one decodes a call, hands it to the gateway and encodes the answer."""
