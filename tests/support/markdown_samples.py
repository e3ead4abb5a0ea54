"""Markdown that must stay inert when it is rendered."""

HOSTILE = [
    *("<script>alert(1)</script>", "<img src=x onerror=alert(1)>", "![a](http://127.0.0.1:9/a.png)", "![a][r]"),
    *("[r]: http://127.0.0.1:9/r.png", "[a](javascript:alert(1))", "<javascript:alert(1)>", "[a](data:text/html,x)"),
    *(r"\href{javascript:alert(1)}{a}", "](javascript:alert(1))", "&lt;", "@@0@@", "</div>", "!", "["),
    *("```", "````", "~~~", "`", "``", "$", "$$", "\\(", "\\)", "\\[", "\\]", "\\", "{", "}"),
    *(
        "\n",
        "\n",
        "\n\n",
        "\r",
        "\u2028",
        "    ",
        "  ",
        "\t",
        "- ",
        "1. ",
        "> ",
        "# ",
        "| a | b |\n|---|---|\n| ",
        " | ",
        "a",
    ),
]
