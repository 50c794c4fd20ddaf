"""The page that shows a run: the data that it gets, and the HTML file that it is built into."""
