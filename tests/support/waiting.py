import time


def wait_until(condition, timeout=30, what=None):
    """Returns the condition's first true value."""
    give_up_at = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"after {timeout} s, still waiting for {what or condition}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.03)
    return value


def stays_true(condition, seconds):
    """For a promise that is about the passing of time itself."""
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        if not condition():
            return False
        time.sleep(0.03)
    return bool(condition())
