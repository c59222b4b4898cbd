import time


def eventually(condition, timeout=60, what=None, longest_pause=0.3):
    """Returns the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still not true after {timeout} s: {what or condition}"
        time.sleep(min(0.01 + waited / 10, longest_pause))  # Asking takes the cores from what is awaited.
    return value
