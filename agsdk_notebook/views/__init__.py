"""Rendering of turns, chats and triggers as widgets, static outputs, terminal text and Markdown files."""
