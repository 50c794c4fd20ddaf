"""The service: the page and a REST API over the engine. It needs the `serve` extra, except for its tokens."""
