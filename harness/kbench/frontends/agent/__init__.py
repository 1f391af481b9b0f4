"""The agent loop: a model at an OpenAI-compatible endpoint works on a problem with the tools."""
