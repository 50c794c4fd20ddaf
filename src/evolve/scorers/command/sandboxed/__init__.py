"""The part of the command scorer that runs in the sandbox."""
