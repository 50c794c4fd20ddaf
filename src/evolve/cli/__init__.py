"""The command line: the `evolve` command, `python main.py --evolve`, and what they print."""
