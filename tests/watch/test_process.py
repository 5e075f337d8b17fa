"""The watched job as a child: its output, terminal, signals and exit code, and what outlives the supervisor."""

import json
import re
import shlex
import sys

import pytest

from tests.lab.cluster import PREFLIGHT
from tests.lab.slurm import Slurm
from tests.watch.night import APART

RUN = f"{PREFLIGHT} run --only node --quiet --inside off"
LEAVE_ON_N1 = "ssh -n n1 env PYTHON_PREFLIGHT_WATCH=$PYTHON_PREFLIGHT_WATCH 'setsid --fork sleep 600 >&- 2>&-'"
COUNTER = """
import os, signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGWINCH):
    signal.signal(number, lambda number, _: got.append(signal.Signals(number).name))
open("ready", "w").close()
while not got:
    time.sleep(0.01)
time.sleep(1)
print("got", *got, *(os.get_terminal_size(1) if os.isatty(1) else ()))
sys.exit(7)
"""
ON_A_TERMINAL = """
import fcntl, os, pty, struct, sys, termios, time
pid, terminal = pty.fork()
if not pid:
    os.execvp("sh", ["sh", "-c", "stty rows 11 cols 77; exec " + sys.argv[1]])
while sys.argv[2:] and not os.path.exists("ready"):
    time.sleep(0.01)
if sys.argv[2:] == ["resize"]:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 99, 0, 0))
elif sys.argv[2:]:
    os.write(terminal, sys.argv[2].encode())
try:
    while data := os.read(terminal, 1000):
        print(ascii(data)[2:-1], end="")
except OSError:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture
def here(lab):
    lab = lab(0)
    (lab.folder / "counter.py").write_text(COUNTER)
    lab.bash = lambda script, **more: lab.run("bash", "-c", script, **more)
    lab.incidents = lambda: [json.loads(line) for path in lab.folder.glob("log") for line in path.open()]
    return lab


def test_a_job_that_ends_well_is_as_it_would_have_been(here):
    job = r"""sh -c 'cat; cat "$0"; printf "\377\0\r\n"; printf $PREFLIGHT_ATTEMPT >&2' <(echo handed)"""
    done = here.bash(f"{RUN} --restarts 1 --incidents log -- {job} >out", stdin="typed\n")
    assert (done.returncode, done.stderr, here.incidents()) == (0, "1", [])
    assert (here.folder / "out").read_bytes() == b"typed\nhanded\n\xff\0\r\n"


@pytest.mark.parametrize("flag", ["", "--watch"])
def test_a_command_that_cannot_be_started_exits_as_in_a_shell(here, flag):
    done = here.bash(f"echo '#!/no/such/python' >job; chmod +x job; {RUN} {flag} -- ./job")
    assert (done.returncode, done.stderr) == (126, "preflight: cannot run ./job: No such file or directory\n")


def test_output_comes_as_it_is_written_and_in_its_order(here):
    job = "sh -c 'for i in $(seq 500); do echo $i; echo $i >&2; done; until grep -q 500 out; do sleep 0.1; done'"
    assert here.bash(f"{RUN} --watch -- {job} >out 2>&1").returncode == 0
    assert (here.folder / "out").read_text().split() == [str(i) for i in range(1, 501) for _ in "12"]


def test_memory_is_bounded_and_the_end_of_a_huge_log_is_explained(here):
    job = "yes 'step 1: loss 0.5' | head -n 30000000; grep VmHWM /proc/$(pgrep -f 'rela[y].py')/status >peak"
    job += "; echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 3"
    done = here.bash(f"set -o pipefail; {RUN} --watch --incidents log -- sh -c {shlex.quote(job)} | wc -l")
    assert (done.returncode, done.stdout.strip()) == (3, "30000001"), done
    assert int((here.folder / "peak").read_text().split()[1]) < 80_000  # KiB, for 510 MB
    (incident,) = here.incidents()
    assert (incident["explanation"]["cause"], incident["action"], incident["exit_code"]) == ("gpu-oom", "reported", 3)
    assert incident["explanation"]["evidence"][0]["line"] == 30000001


def test_a_reader_that_leaves_ends_the_job_as_ever(here):
    done = here.bash(f"set -o pipefail; {RUN} --restarts 2 --incidents log -- yes | head -n 1")
    assert (done.returncode, done.stdout, done.stderr, here.incidents()) == (141, "y\n", "", [])


@pytest.mark.parametrize(("number", "whom"), [("TERM", "$!"), ("TERM", "-$!"), ("USR1", "$!")])
def test_a_signal_arrives_once_and_nothing_is_retried(here, number, whom):
    start = f"set -m; {RUN} --restarts 2 --incidents log -- python counter.py & set +m"
    done = here.bash(f"{start}; until [ -e ready ]; do sleep 0.05; done; kill -{number} -- {whom}; wait $!")
    assert (done.returncode, done.stdout, here.incidents()) == (7, f"got SIG{number}\n", []), done


def test_an_ignored_signal_stays_ignored(here):
    done = here.bash(f"nohup {RUN} --watch -- sh -c 'kill -HUP $$ $PPID; echo alive'")
    assert (done.returncode, done.stdout) == (0, "alive\n")


@pytest.mark.parametrize(
    ("job", "typed", "code", "shown"),
    [
        ("sh -c '[ -t 1 -a -t 2 ] && stty size <&1'", [], 0, r"^11 77\\r\\n$"),
        ("sh -c 'touch ready; read line; echo \"<$line>\"'", ["hello\n"], 0, "<hello>"),
        ("python counter.py", ["\x03"], 7, r"got SIGINT 77 11\\r"),
        ("python counter.py", ["resize"], 7, r"got SIGWINCH( SIGWINCH)? 99 33\\r"),
    ],
)
def test_on_a_terminal(here, job, typed, code, shown):
    done = here.run(sys.executable, "-c", ON_A_TERMINAL, f"{RUN} --watch -- {job}", *typed)
    # Before the job starts, a line of progress is drawn and wiped.
    assert done.returncode == code and re.search(shown, done.stdout.rpartition("[2K")[2] if not typed else done.stdout)


def test_the_job_outlives_a_supervisor_that_is_killed(here):
    job = "sh -c 'kill -KILL $PPID; sleep 1; echo still here; echo and here >&2'"
    done = here.bash(f"{RUN} --restarts 2 -- {job}; echo $?; sleep 2; pgrep -fc 'rela[y].py'")
    assert done.stdout.split("\n")[:3] == ["137", "still here", "0"] and "and here" in done.stderr, done


def test_an_unknown_failure_is_retried_until_it_repeats(here):
    job = "sh -c 'echo $PREFLIGHT_ATTEMPT; setsid sleep 600 & exit 3'"
    told = "--on-incident 'cat >>told; exit 9' --history history.db"
    done = here.bash(f"{RUN} --restarts 5 --incidents log {told} -- {job}; echo $?; pgrep -c sleep")
    assert done.stdout.split() == ["1", "2", "3", "0"], done
    assert [each["action"] for each in here.incidents()] == ["restarted", "gave-up"]
    assert "giving up: the same failure came again at once" in done.stderr
    assert "the job exited with status 3, and its output does not show why" in done.stderr
    assert (here.folder / "told").read_text() == (here.folder / "log").read_text()
    assert "--on-incident failed with status 9" in done.stderr
    kept = json.loads(here.bash(f"{PREFLIGHT} history --history history.db --format json").stdout)
    assert kept["incidents"] == here.incidents()


def test_silence_without_ranks_is_no_stall(here):
    done = here.bash(f"{RUN} --restarts 1 --stall 1 --incidents log -- sleep 6")
    assert (done.returncode, here.incidents(), done.stderr.count("is left alone")) == (0, [], 1), done


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--incidents log -- true", "--incidents needs --watch"),
        ("--watch --stall nan -- true", "--stall"),
        ("--watch --incidents gone/log -- true", "its folder is missing"),
        ("--watch --incidents a.json --output a.json -- true", "named for two outputs"),
        ("--watch -- echo {hosts}", "needs hosts to choose from"),
        ("--watch n1 -- A={master} true", "put env before"),
    ],
)
def test_wrong_usage(here, words, said):
    done = here.bash(f"{RUN} {words}")
    assert done.returncode == 2 and said in done.stderr, done


def test_hosts_are_filled_in_and_a_dead_one_is_passed_over(lab):
    nodes = lab(3)
    nodes.firewall("n1", "tcp dport 22 reject with tcp reset")
    job = ["sh", "-c", "hosts=own; echo {hosts} {master} ${hosts} $PREFLIGHT_HOSTS"]
    done = nodes.run(*RUN.split(), "n[1-3]", "--need", 2, "--watch", "--", *job)
    assert (done.returncode, done.stdout) == (0, "n2,n3 n2 own n2,n3\n"), done


def test_a_slow_reader_does_not_hide_a_bug(here):
    job = "sh -c 'seq 25000; echo \"[rank0]: ValueError: no such layer\"; exit 1'"
    impatient = "from preflight.watch import process as p; p._ANSWER_SECONDS = 0.5; import preflight.__main__"
    run = RUN.replace(PREFLIGHT, f"python -c '{impatient}'")
    done = here.bash(f"{run} --restarts 1 --incidents log -- {job} | (read -r _; sleep 3; wc -l)")
    told = [(each["explanation"]["cause"], each["action"]) for each in here.incidents()]
    assert (done.stdout, told) == ("25000\n", [("application", "reported")]), done


def watch_on(nodes, script, *options):
    (nodes.folder / "job.sh").write_text(script)
    return nodes.run(*APART, *RUN.split(), "n[1-2]", *options, "--", "sh", "job.sh")


def test_ranks_that_outlive_their_container_client_get_no_second_attempt_beside_them(lab):
    nodes = lab(2, own_pids=True)
    rank = f"env -i RANK=0 setsid --fork {sys.executable} -c 'import time; time.sleep(600)'"
    done = watch_on(nodes, f'echo started; {LEAVE_ON_N1}; ssh -n n1 "{rank} >&- 2>&-"; exit 3', "--restarts", 1)
    assert done.stdout == "started\n" and "may be this job's still run on n1" in done.stderr, done
    assert "sleep 600" not in nodes.processes()


def test_a_signal_between_two_attempts_leaves_nothing_running(lab):
    nodes = lab(2, own_pids=True)
    (nodes.folder / "stop.sh").write_text("(until [ -e checking ]; do sleep 0.05; done; rm failed; kill $1) >&- 2>&- &")
    script = f"echo started; {LEAVE_ON_N1}; env -i PATH=$PATH sh stop.sh $PPID; touch failed; exit 3"
    setup = f"cd {nodes.folder}; if [ -e failed ]; then touch checking; sleep 3; fi"
    done = watch_on(nodes, script, "--restarts", 1, "--setup", setup)
    assert (done.returncode, done.stdout) == (130, "started\n"), done
    assert "sleep 600" not in nodes.processes()


def test_a_cancelled_step_whose_output_goes_to_files_is_not_retried(lab):
    slurm = Slurm(lab(1, own_pids=True))
    task = "echo started >>tries; scancel $SLURM_JOB_ID.$SLURM_STEP_ID; sleep 600; exit 1"
    done = slurm.run("salloc", *RUN.split(), "--restarts", 1, "--", "srun", "--output=out", "sh", "-c", task)
    assert (slurm.lab.folder / "tries").read_text() == "started\n" and "told it to end" in done.stderr, done


def test_each_task_of_an_array_keeps_its_own_nodes(lab):
    """The last task has the array's own id, for which squeue lists them all."""
    slurm = Slurm(lab(2))
    slurm.run("sbatch", "--array=1-2", "--exclusive", "--wrap", "sleep 600")
    slurm.lab.wait_until(lambda: slurm.run("squeue", "--format=%T").stdout.count("RUNNING") == 2, 60)
    slurm.run("scontrol", "suspend", "1_2")  # so that it is not listed first
    nodes = dict(row.split() for row in slurm.run("squeue", "--noheader", "--format=%A %N").stdout.splitlines())
    ask = "from preflight.watch.placement import *; print(*still_allocated(['n1', 'n2'], '1'))"
    assert slurm.run("python", "-c", ask).stdout.split() == [nodes["1"]]
