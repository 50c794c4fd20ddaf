"""The page that shows a run: what it is told, and the one file that it is."""
