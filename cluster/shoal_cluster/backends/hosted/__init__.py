"""What the backends share that run an OpenAI-compatible engine as their instance's child process."""
