"""The background import of slow modules that `%load_ext` starts."""

import contextlib
import subprocess
import sys

import pytest

from tests.support.kernels import KernelDriver, build_patch_code


def test_load_ext_imports_no_slow_module_on_main_thread():
    code = build_patch_code("agsdk_notebook.magics.preload.start_preload", "lambda: None") + (
        "import sys, IPython;"
        "IPython.InteractiveShell.instance().run_line_magic('load_ext', 'agsdk_notebook');"
        "print({'pandas', 'aiohttp', 'pydantic', 'ipywidgets', 'google.antigravity'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.kernel
@pytest.mark.fresh_interpreter
def test_load_ext_and_first_answer_import_no_file_or_table_library(provider, start_kernel, tmp_path):
    (tmp_path / ".env").write_text("REGION=eu")
    kernel = start_kernel()
    kernel.run("import sys")
    kernel.run("%%agent\nHi")
    assert kernel.evaluate("sorted({'chardet', 'python_calamine', 'sklearn', 'scipy'} & set(sys.modules))") == []


@pytest.mark.kernel
@pytest.mark.fresh_interpreter
def test_process_forked_during_preload_can_import_and_has_gc_enabled(provider, tmp_path):
    with contextlib.closing(KernelDriver(tmp_path)) as kernel:
        execution = kernel.run(
            "import gc, multiprocessing\n"
            "def import_modules(_):\n"
            "    import aiohttp, pydantic, ipywidgets, google.genai\n"
            "    return gc.isenabled()\n"
            "%load_ext agsdk_notebook\n"
            "with multiprocessing.get_context('fork').Pool(2) as pool: print(pool.map(import_modules, range(2)))"
        )
    assert "[True, True]" in execution.stream_text
