"""`python -m evolve`."""

from evolve.cli.app import main

main()
