"""Another module's state, for tests/guards/test_outside_state.py."""

beta = 1.0


def scaled(x):
    return x * beta
