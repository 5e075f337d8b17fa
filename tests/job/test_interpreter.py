import subprocess
import sys

import pytest

from preflight.job.describe import describe
from preflight.job.options import Options


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX"])
def test_without_a_torch_of_our_own_the_activated_python_is_the_jobs(tmp_path, monkeypatch, variable):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").symlink_to(sys.executable)

    def chosen(**options):
        return describe(Options(**options), [], {variable: str(tmp_path)}).access.python

    assert chosen() is None
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert subprocess.getoutput(f"echo {chosen()}") == str(tmp_path / "bin/python3")
    assert (chosen(python="mine"), chosen(setup="module load torch")) == ("mine", None)
