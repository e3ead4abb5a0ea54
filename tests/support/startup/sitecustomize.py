"""Interpreter settings that speed up the tests. pytest loads them as a plugin, and its subprocesses from PYTHONPATH."""

import gc
import sys

# jsonschema imports this optional package for the `iri` format, which nothing here uses. The import takes two seconds.
sys.modules["rfc3987_syntax"] = None
# With the default of 700 allocations, garbage collection takes a fifth of the time of imports.
gc.set_threshold(50_000)
