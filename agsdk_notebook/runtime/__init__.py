"""Integration with the SDK's runtime, a child process, including all workarounds for its behaviour.

No other package imports this one statically. A chat imports it by name when a turn needs the runtime.
"""
