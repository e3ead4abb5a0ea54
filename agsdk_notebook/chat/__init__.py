"""The `Chat` class and its parts: settings, transcript, budget, turn queue and SDK adapters."""
