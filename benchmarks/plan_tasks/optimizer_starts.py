"""Eight more starts for `optimizer.py`: well-known methods, all with a rate of 0.001."""


def momentum(gradient, mean, square):
    mean = 0.9 * mean + gradient
    return -0.001 * mean, mean, square


def nesterov(gradient, mean, square):
    mean = 0.9 * mean + gradient
    return -0.001 * (gradient + 0.9 * mean), mean, square


def clipped(gradient, mean, square):
    return -0.001 * max(-10.0, min(10.0, gradient)), mean, square


def sign(gradient, mean, square):
    return -0.001 * gradient / (abs(gradient) + 1e-8), mean, square


def adagrad(gradient, mean, square):
    square = square + gradient * gradient
    return -0.001 * gradient / (square**0.5 + 1e-8), mean, square


def rmsprop(gradient, mean, square):
    square = 0.9 * square + 0.1 * gradient * gradient
    return -0.001 * gradient / (square**0.5 + 1e-8), mean, square


def adam(gradient, mean, square):
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient * gradient
    return -0.001 * mean / (square**0.5 + 1e-8), mean, square


def adamax(gradient, mean, square):
    mean = 0.9 * mean + 0.1 * gradient
    square = max(0.999 * square, abs(gradient))
    return -0.001 * mean / (square + 1e-8), mean, square
