"""The event sources of each trigger type, and their supporting modules."""
