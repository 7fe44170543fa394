"""OpenAI's API over the engine. It needs the extra `zoo-core[serve]`."""
