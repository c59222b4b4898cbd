import time


def eventually(condition, timeout=60, what=None):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s: {what or condition}"
        time.sleep(0.02)
    return value
