"""Waiting for a condition, in place of a sleep."""

import time


def wait_until(predicate, timeout=20):
    """Call `predicate` until it gives a truthy value, and return that value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            code = getattr(predicate, "__code__", None)
            name = f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}" if code else None
            raise AssertionError(f"{name or predicate} still gave {value!r} after {timeout} s")
        time.sleep(0.02)
    return value
