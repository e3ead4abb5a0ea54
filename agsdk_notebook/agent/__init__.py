"""The execution of one agent turn: its specification, loop, tools, approvals and steps."""
