"""The config file, through the command. No test gets as far as a node."""

import os
import shlex
import socket
import sys
from pathlib import Path

import pytest

import preflight
from preflight.cli import check, commands
from preflight.cli.config import config_keys
from preflight.coordinator.outcome import CheckOutcome
from preflight.job.config import read_config
from tests.facts import Scene

EXAMPLE = Path(__file__).parents[2] / "examples/preflight.toml"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    folder.mkdir(mode=0o755)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    monkeypatch.setattr(os, "environ", {name: os.environ[name] for name in ("PATH", "XDG_CONFIG_HOME")})
    return folder


def save(path, text, mode=0o644):
    Path(path).parent.mkdir(parents=True, exist_ok=True, mode=0o755)
    Path(path).write_text(text)
    Path(path).chmod(mode)


@pytest.fixture
def planned(project, monkeypatch):
    """Runs a command line beside this preflight.toml, and gives the plan that would have been checked."""
    plans = []

    def instead(plan, *_):
        plans.append(plan)
        return Scene().report()

    def run(text, line="check", mode=0o644):
        if text is not None:
            save("preflight.toml", text, mode)
        plans.clear()
        commands.app_with()(shlex.split(line), standalone_mode=False)
        return plans[0] if plans else None

    monkeypatch.setattr(check, "check_plan", instead)
    monkeypatch.setattr("preflight.cli.run.check_and_share", lambda *given: CheckOutcome(instead(*given)))
    return run


def test_the_first_file_counts_and_is_named(planned, project, capsys):
    assert (planned(None).job.gpus, capsys.readouterr().err) == (None, "")
    save("../xdg/preflight/config.toml", "gpus = 1\nstrict = true")
    save("named.toml", "gpus = 3")
    assert planned(None).job.gpus == 1
    capsys.readouterr()
    job = planned("gpus = 2").job
    assert (job.gpus, job.strict, capsys.readouterr().err) == (2, False, f"preflight: using {project}/preflight.toml\n")
    assert planned(None, "check --config named.toml --quiet").job.gpus == 3
    assert planned(None, "check --config /dev/null").job.gpus is None
    assert capsys.readouterr().err == ""


def test_flags_win_even_with_their_default_value(planned):
    text = 'strict = true\nsweep = true\nsmoke = "off"\nskip = "gpu"\nnproc_per_node = 2\nmin-busbw = 3'
    job = planned(text).job
    assert (job.strict, job.smoke, job.skip, job.nproc_per_node, job.min_busbw) == (True, "off", ["gpu"], 2, 3)
    job = planned(text, "check --no-strict --smoke auto --skip net").job
    assert (job.strict, job.sweep, job.smoke, job.skip) == (False, True, "auto", ["net"])


def test_a_flag_wins_over_a_key_that_it_conflicts_with(planned):
    assert planned('smoke = "nccl"', "check --passive").job.smoke == "auto"
    assert not planned("passive = true", "check --smoke gloo").job.passive
    assert planned('via = "false {host}"', "check a --transport ssh").access.transport == "ssh"
    assert planned('transport = "ssh"', "check a --via false").access.transport == "via"
    with pytest.raises(preflight.UsageError, match="runs no all-reduce"):
        planned('passive = true\nsmoke = "nccl"')


def test_the_flags_variables_lie_over_the_files(planned, project):
    save("site.env", "NCCL_A=1\nNCCL_B=1")
    save("my.env", "NCCL_C=3")
    text = 'env-file = "site.env"\n[env]\nNCCL_B = 2\nNCCL_C = "2"\nNCCL_D = "2"'
    env = planned(text, "check --env-file my.env --env NCCL_D=4").job.env
    assert [env[f"NCCL_{letter}"].value for letter in "ABCD"] == ["1", "2", "3", "4"]
    assert env["NCCL_B"].source == f"{project}/preflight.toml"
    assert planned('env = "NCCL_A==x"').job.env["NCCL_A"].value == "=x"


def test_paths_are_relative_to_the_file(planned, project):
    save("site/hosts", "a")
    save("site/p.toml", "[expect]\ngpus = 1")
    text = (
        'hostfile = "hosts"\nprofile = "p.toml"\npath = ["data", "~/x"]\noutput = "r.json"\npython = "env/bin/python"'
    )
    save("site/c.toml", text)
    plan, site = planned(None, "check --config site/c.toml"), project / "site"
    assert (plan.job.hosts, plan.job.profile.name) == (["a"], f"{site}/p.toml")
    assert plan.job.paths == [f"{site}/data", "~/x"]
    assert shlex.split(plan.access.python) == [f"{site}/env/bin/python"]
    assert (site / "r.json").exists()


def test_the_files_hosts_are_a_last_resort(planned):
    save("hosts", "b")
    save("other", "d")
    text, here = 'hosts = "a"\nhostfile = "hosts"\nvia = "false {host}"', [socket.gethostname()]
    assert planned(text).job.hosts == planned(text, "run --dry-run -- true").job.hosts == ["a", "b"]
    assert planned(text, "check c").job.hosts == ["c"]
    assert planned(text, "check --hostfile other").job.hosts == ["d"]
    assert planned(text, "check --transport local").job.hosts == here
    assert planned(text, f"run --dry-run -- {sys.executable} t.py").job.hosts == here
    save("deepspeed", "#!/bin/sh", 0o755)
    save("slots", "e slots=1\nf slots=1")
    assert planned(text, "run --dry-run -- ./deepspeed --hostfile slots t.py").job.hosts == ["e", "f"]
    assert planned(text, "run --dry-run -- NNODES=2 NODE_RANK=0 MASTER_ADDR=m true").access.transport == "peer"
    os.environ |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "s[1-2]"}
    assert (planned(text).job.hosts, planned(text).access.transport) == (["s1", "s2"], "slurm")


def test_a_launch_command_wins_over_the_file(planned):
    text = 'hosts = "a"\nnproc-per-node = 8\nmaster-port = 1\npython = "other"\ndry-run = true'
    plan = planned(text, f"run -- {sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-port 7 t.py")
    assert (plan.access.transport, plan.job.nproc_per_node, plan.job.master_port) == ("local", 2, 7)
    assert plan.access.python == sys.executable


def test_other_commands_take_what_suits_them(planned, capsys):
    text = 'hosts = "a"\nhistory = "h.db"\ndry-run = true\noutput = "r.json"'
    planned(text)
    capsys.readouterr()
    planned(text, "history")
    assert "1 run" in capsys.readouterr().out
    assert planned(text + '\nprofile = "to-be-learnt.toml"', "learn").job.hosts == ["a"]
    planned("nonsense", "show r.json")
    planned("nonsense", "diff r.json r.json")
    assert preflight.check(via="false").job.hosts == [socket.gethostname()]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("hostfiel = 'h'", "no key 'hostfiel'; did you mean hostfile?"),
        ("[check]\ngpus = 1", "under no [heading]"),
        ("gpus = '8'", "gpus takes a whole number"),
        ("gpus = true", "gpus takes a whole number"),
        ("gpus = 0", "gpus takes a number from 1 up"),
        ("history_runs = 0", "history_runs takes a number from 1"),
        ("strict = 'no'", "strict takes true or false"),
        ("smoke = false", 'smoke takes "auto", "nccl", "gloo", "off"'),
        ("skip = [1]", "skip takes text in quotes, or a list of such"),
        ("python = ['a']", "python takes text in quotes"),
        ("history = ''", "history is empty"),
        ('setup = "a\\u0000"', "null character"),
        ("hosts = 'n[1-'", "not a host name"),
        ("env = 'A'", "env takes NAME=VALUE"),
        ("[env]\nA = true", "value of 'A' in quotes"),
        ("[env]\nprofile = 'p'", "move it above [env]"),
        ("host-keys = 'off'\nhost_keys = 'off'", "set twice"),
        ("gpus: 8", "line 1"),
    ],
)
def test_a_wrong_file_is_named_with_its_key(planned, text, said):
    with pytest.raises(preflight.UsageError) as error:
        planned(text)
    assert "preflight.toml: " in str(error.value)
    assert said in str(error.value)


def test_no_output_replaces_the_file_or_what_it_names(planned):
    save("hosts.json", "a")
    save("env", "A=1")
    for line in ("--bad-hosts preflight.toml", "--history preflight.toml", "--good-hosts env", "-o hosts.json"):
        with pytest.raises(preflight.UsageError, match="is an input"):
            planned('hostfile = "hosts.json"\nenv-file = "env"', f"check {line}")


def test_a_pipe_that_is_found_is_not_read(planned):
    os.mkfifo("preflight.toml")
    with pytest.raises(preflight.UsageError, match="is not a file"):
        planned(None)


@pytest.mark.parametrize(
    "text",
    [
        *(f"{key} = 'false'" for key in ("via", "setup", "python", "srun-args", "jump", "history", "bad-hosts")),
        *(f"{key} = '/dev/null'" for key in ("ssh-config", "identity", "env-file")),
        *("env.LD_PRELOAD = 'x'", "output = 'r.json'", "host-keys = 'off'", "history-runs = 1", "profile = 'p.toml'"),
    ],
)
def test_a_file_that_others_can_write_may_run_and_write_nothing(planned, text):
    save("p.toml", "[site.mine]\nrun = 'mine'")
    save("mine", "#!/bin/sh\n")
    with pytest.raises(preflight.UsageError, match=r"may not .* others can write"):
        planned(text, mode=0o664)
    assert planned(None, "check --config preflight.toml")
    assert planned(text)


def test_such_a_file_may_still_describe_the_nodes(planned):
    save("p.toml", "[expect]\ngpus = 1")
    job = planned("hosts = 'a'\nprofile = 'p.toml'\nstrict = true\npython = 'x'", "check --python y", mode=0o666).job
    assert (job.hosts, job.strict, job.profile.rules.expect.gpus) == (["a"], True, 1)


def test_the_folder_the_owner_and_a_links_target_count_too(planned, project, monkeypatch):
    save("elsewhere/c.toml", "setup = 'true'")
    Path("preflight.toml").symlink_to("elsewhere/c.toml")
    for folder in (project, project / "elsewhere"):
        assert planned(None)
        folder.chmod(0o1777)
        with pytest.raises(preflight.UsageError, match=f"others can write {folder} "):
            planned(None)
        folder.chmod(0o755)
    monkeypatch.setattr(os, "geteuid", lambda: project.stat().st_uid + 1)
    with pytest.raises(preflight.UsageError, match="belongs to another user"):
        planned(None)


def test_the_example_is_right():
    values = read_config(EXAMPLE, config_keys(), ["hostfile", "profile", "env_file"]).values
    assert all(map(os.path.exists, (values["hostfile"], values["profile"], *values["env_file"])))


def test_only_the_first_of_a_jobs_ranks_names_the_file(planned, capsys, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "5")
    assert (planned("gpus = 2").job.gpus, capsys.readouterr().err) == (2, "")
