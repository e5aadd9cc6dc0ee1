"""OpenAI's and Anthropic's APIs over the engine. Most of it needs the extra `serve`."""
