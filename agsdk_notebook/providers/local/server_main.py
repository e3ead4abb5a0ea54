"""The local model's subprocess. It reads a JSON config from stdin, reports on stdout, and exits when stdin closes."""

import json
import os
import sys
import threading

from agsdk_notebook.providers.local import weights


def report_status(text: str, tag: str = "progress") -> None:
    """Write an `@tag text` line for the parent process."""
    # Use a single write, because llama.cpp logs to the same pipe and could otherwise split the line.
    os.write(sys.stdout.fileno(), f"\n@{tag} {text}\n".encode())


def count_usable_cores() -> int:
    """Return the thread count, at most 8. llama.cpp is very slow with more threads than a container's CPU limit."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpu_limit = int(float(os.environ.get("CPU_LIMIT") or core_count))  # JupyterHub sets CPU_LIMIT.
    return min(core_count, cpu_limit or 1, 8)


def serve_model(path: str, context_window: int, token: str) -> None:
    """Serve the GGUF file at `path` on a free loopback port, with `token` as the API key. Never return."""
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = path
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [token]
    params.cors_origins = "http://127.0.0.1"
    params.ui = False
    params.n_ctx = context_window
    params.n_parallel = 1
    params.cache_ram_mib = 0
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = count_usable_cores()
    params.use_jinja = True
    params.warmup = False
    server = xllamacpp.Server(params)
    report_status(server.listening_address, "address")
    threading.Event().wait()


def exit_with_parent() -> None:
    """Block until stdin closes, then terminate the process."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    config = json.loads(sys.stdin.readline())
    threading.Thread(target=exit_with_parent, daemon=True).start()
    weights_path = config["weights"] or str(weights.prepare_weights(lambda text: report_status(text, "download")))
    report_status("Loading the local model")
    serve_model(weights_path, config["window"], config["token"])
