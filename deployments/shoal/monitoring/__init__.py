"""The server's metrics, traces and status page."""
