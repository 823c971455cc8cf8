"""`mobius serve`: an OpenAI-compatible HTTP server over the Engine."""
