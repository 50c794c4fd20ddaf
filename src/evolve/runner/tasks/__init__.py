"""Tasks: runs that are submitted to the engine, the REST API, MCP or GitHub."""
