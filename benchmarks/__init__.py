"""Performance benchmarks. `python -m benchmarks` runs them all and regenerates the tables in docs/performance.md.

Each section is a module whose `generate_tables` function yields a `(title, header, rows)` tuple for each table.
"""
