"""AMD's manifests are NVIDIA's but for how a pod gets its GPUs. A real API server sees them in tests/gate."""

from pathlib import Path

import yaml

MANIFESTS = Path(__file__).parents[2] / "launcher/kubernetes"


def last_of(name):
    return list(yaml.safe_load_all((MANIFESTS / name).read_text()))[-1]


def test_the_training_job_differs_only_in_its_resource():
    theirs = yaml.safe_dump(last_of("train-job.yaml")).replace("nvidia.com/gpu", "amd.com/gpu")
    assert yaml.safe_dump(last_of("amd/train-job.yaml")) == theirs


def test_the_gate_runs_the_same_command_with_the_same_account_and_mounts():
    ours, theirs = (last_of(name)["spec"]["template"]["spec"] for name in ("amd/gate.yaml", "gate.yaml"))
    assert {key for key in theirs if ours.get(key) != theirs[key]} == {
        *("nodeSelector", "runtimeClassName", "containers", "volumes")
    }
    ((ours,), (theirs,)) = ours["containers"], theirs["containers"]
    assert {key for key in theirs if ours[key] != theirs[key]} == {"image", "env", "volumeMounts"}
    assert [mount["mountPath"] for mount in ours["volumeMounts"] if mount not in theirs["volumeMounts"]] == ["/dev"]
