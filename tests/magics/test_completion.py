"""Tab completion of the magics, in a real kernel."""


def get_completions(kernel, source):
    """Return `source` as completed by each of the kernel's matches."""
    request_id = kernel.client.complete(source)
    while (reply := kernel.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != request_id:
        pass
    prefix = source[: reply["content"]["cursor_start"]]
    return [prefix + match for match in reply["content"]["matches"]]


def test_subcommands_options_models_and_variables_are_completed(kernel):
    kernel.run("def my_tool(): pass\nsales = 1")
    assert get_completions(kernel, "%agent his") == ["%agent history"]
    assert get_completions(kernel, "%%agent --back") == ["%%agent --background"]
    assert get_completions(kernel, "%agent use openai/m --base") == ["%agent use openai/m --base-url"]
    assert get_completions(kernel, "%%agent -m loc") == ["%%agent -m local"]
    assert get_completions(kernel, "%agent tools add my") == ["%agent tools add my_tool"]
    assert get_completions(kernel, "%trigger cron a b --catch") == ["%trigger cron a b --catch-up"]
    assert get_completions(kernel, "%agent label sal") == ["%agent label sales"]
    assert get_completions(kernel, "%agent label sales --fi") == ["%agent label sales --file"]
    assert get_completions(kernel, "%%agent --match sales sal") == ["%%agent --match sales sales"]
    kernel.run("class Table:\n    columns = ['mood']\ngold = Table()")
    assert get_completions(kernel, "%%agent --each gold --truth a=m") == ["%%agent --each gold --truth a=mood"]
    assert get_completions(kernel, "%%agent --truth a=gold.m") == ["%%agent --truth a=gold.mood"]
    assert get_completions(kernel, "%%agent\nSee {{sal") == ["%%agent\nSee {{sales"]
