"""The code that runs a whole program inside the sandbox."""
