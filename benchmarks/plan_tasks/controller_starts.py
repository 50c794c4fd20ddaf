"""Eight more starts for `controller.py`: well-known controllers, all with gains of 1."""


def integral(error, total, last):
    total = total + error
    return 1.0 * total, total, last


def proportional_integral(error, total, last):
    total = total + error
    return 1.0 * error + 1.0 * total, total, last


def proportional_derivative(error, total, last):
    return 1.0 * error + 1.0 * (error - last), total, error


def all_three(error, total, last):
    total = total + error
    return 1.0 * error + 1.0 * total + 1.0 * (error - last), total, error


def limited_integral(error, total, last):
    total = max(-1.0, min(1.0, total + error))
    return 1.0 * error + 1.0 * total + 1.0 * (error - last), total, error


def feedforward(error, total, last):
    return 1.0 + 1.0 * error, total, last


def on_off(error, total, last):
    return 1.0 if error > 0.0 else -1.0, total, last


def sliding_mode(error, total, last):
    surface = error + 1.0 * (error - last)
    return 1.0 * surface / (abs(surface) + 1.0), total, error
