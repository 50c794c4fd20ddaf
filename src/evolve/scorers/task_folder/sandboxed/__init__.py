"""The part that runs inside the sandbox, beside the task's evaluator. It uses only the standard library."""
