"""`ingot serve`: an engine behind the OpenAI API."""
