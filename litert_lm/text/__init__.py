"""Text in and out: tokenizers, chat templates, stops, tool calls and constraints."""
