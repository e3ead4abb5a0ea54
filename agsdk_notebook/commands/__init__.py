"""The subcommands of `agsdk`, and the headless kernel that some of them run."""
