"""The OpenAI API over the engine. Most of it needs the extra `serve`."""
