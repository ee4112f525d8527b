"""Python runs this in every process that a test starts, the ranks that hetps starts included."""

import gc
import os
import runpy
import sys
import types

gc.set_threshold(50_000)  # By default, collections take a third of the time to import PyTorch.

if os.environ.get("TEST_BLANK_REPORTS"):
    page = sys.modules["hetps._report.page"] = types.ModuleType("hetps._report.page")
    page.render = lambda *run: ""

if script := os.environ.get("TEST_STARTUP_SCRIPT"):
    runpy.run_path(script)
