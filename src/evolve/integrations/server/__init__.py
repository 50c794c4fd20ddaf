"""The HTTP service: the page and the REST API. Everything but its tokens needs the `serve` extra."""
