"""From a script and its settings to a finished run."""
