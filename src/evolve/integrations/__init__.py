"""The ways in which other tools use Evolve: MCP, GitHub, and the REST API with its page."""
