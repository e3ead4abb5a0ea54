"""Triggers: an event source adds events to a persistent queue (the inbox), and a worker runs them one at a time."""
