"""Chats: from messages to a prompt, and from new tokens to reasoning, text and tool calls."""
