"""The table operators: `--each` (map), `--over` (reduce), `--match`, `--dedupe` and `--rank`."""
