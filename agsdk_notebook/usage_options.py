"""The options that `agsdk usage` and `%agent usage --project` share."""

DIRECTORY_HELP = "include every store at or below this directory; by default the current one"
CSV_HELP = "print CSV"
FIELDS = ("day", "month", "notebook", "chat", "trigger", "model")
#: The flag, the metavar and the help of each option that takes a value.
VALUE_OPTIONS = (
    ("--since", "DATE", "the first day to include, as YYYY-MM-DD"),
    ("--until", "DATE", "the last day to include"),
    ("--by", "FIELDS", f"group by any of {', '.join(FIELDS)}; month,notebook by default"),
)
