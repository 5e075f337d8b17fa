"""The command and the API take the same options, and refuse the same values."""

import inspect

import pytest
import typer

import preflight
from preflight.cli.commands import app_with
from preflight.job.options import Options


def test_both_doors_have_every_option():
    flags = {parameter.name for parameter in typer.main.get_command(app_with()).commands["check"].params}
    arguments = inspect.signature(preflight.check).parameters
    assert set(arguments) == set(Options.__struct_fields__) - {"configured"} <= flags
    for name, argument in arguments.items():
        assert (argument.default or None) == (getattr(Options(), name) or None), name


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"hosts": []}, "empty"),
        ({"hosts": ()}, "empty"),
        ({"hosts": ""}, "empty"),
        ({"hosts": iter([])}, "empty"),
        ({"hosts": [1]}, "hosts"),
        ({"nproc_per_node": 100_000}, "from 1 to 256"),
        ({"nproc_per_node": "2"}, "Expected `int.*nproc_per_node"),
        ({"master_port": 0}, "from 1 to 65535"),
        ({"min_busbw": float("nan")}, "from 0 up"),
        ({"ssh_config": "no-such-file"}, "no-such-file"),
        ({"identity": 3}, "identity"),
        ({"env": ["A=1"]}, "env takes"),
        ({"env": {"A": None}}, "env takes"),
        ({"setup": "a\0"}, "null"),
        ({"host_keys": "never"}, "host_keys"),
        ({"transport": "local"}, "--via is a transport"),
        ({"backend": "mpi"}, "backend"),
        ({"only": "nope"}, "no check 'nope'"),
    ],
)
def test_the_api_refuses_wrong_options(options, said):
    with pytest.raises(preflight.UsageError, match=said):
        preflight.check(via="false", **options)


def test_the_apis_options_reach_the_job(tmp_path):
    (tmp_path / "hosts").write_text("a")
    (tmp_path / "env").write_text("NCCL_A=file\nNCCL_B=file")
    files = {"hostfile": tmp_path / "hosts", "env_file": tmp_path / "env", "paths": [tmp_path]}
    job = preflight.check(via="false", env={"NCCL_B": 1}, master_port=7, sweep=True, only="gpu,net", **files).job
    assert (job.hosts, job.master_port, job.sweep, job.only, job.paths) == (
        ["a"],
        7,
        True,
        ["gpu", "net"],
        [str(tmp_path)],
    )
    assert (job.env["NCCL_A"].value, job.env["NCCL_B"].value) == ("file", "1")
