import os
import subprocess
import sys
from collections import Counter

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
def test_what_the_interpreter_accepts_also_compiles(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "tests.ops.compile_column_kernels"]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True)
    assert sorted(Counter(output.split()).values()) == [2] * 11 + [3, 4]
