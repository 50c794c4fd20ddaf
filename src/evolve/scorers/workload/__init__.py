"""Profiles, times and checks a whole program: a command, the benchmarks or the tests."""
