"""Tool functions, a schema and an MCP server that several test modules use."""

import pydantic
from PIL import Image

from tests.support.provider import MockReply

THINK_AND_ADD = MockReply("Adding.", "Both at once.", [("add", {"a": 1, "b": 2}), ("add", {"a": "x"})])


class Sum(pydantic.BaseModel):
    total: int = pydantic.Field(ge=0, le=9)


def add(a: int, b: int = 0) -> int:
    """Add two numbers."""
    return a + b


def plot():
    return Image.new("RGB", (8, 8), "red")


SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("sums")

@server.tool()
def times(a: int, b: int) -> int:
    "Multiply."
    return a * b

@server.tool()
def health() -> str:
    return "Error rate: 2%"

@server.tool()
def broken() -> str:
    raise ValueError

server.run()
"""
