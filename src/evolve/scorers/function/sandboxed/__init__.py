"""The part of the function scorer that runs inside the sandbox.

The coordinator imports only `messages` and `outline`, which run no user code.
"""
