"""The shipped manifests on a real API server. The gate runs as the DaemonSet's pod would, under its RBAC."""

import contextlib
import json
import re
import subprocess
import threading

import pytest
import yaml

from tests.gate.nodes import HEALTHY, LAUNCHER, REMAP_PENDING, REMAP_REASON, configure, gate, gpu_node, install, sh
from tests.lab.cluster import Lab
from tests.lab.kubernetes import Kubernetes

pytestmark = pytest.mark.lab

MANIFESTS = LAUNCHER / "kubernetes"
OURS, NEW = "preflight/unhealthy", "preflight/unchecked"
NOT_LOADED, MISMATCH = {"-.Init": "!9"}, {"-.Init": "!18"}
ANOTHERS = {"key": "example.com/maintenance", "effect": "NoExecute"}


class Cluster:
    def __init__(self, lab):
        self.lab, self.api = install(lab), Kubernetes(lab)
        runtime = {"kind": "RuntimeClass", "metadata": {"name": "nvidia"}, "handler": "nvidia"}  # the GPU Operator's
        self.api.create(runtime | {"apiVersion": "node.k8s.io/v1"})
        (as_in_the_manual,) = re.findall(r"^kubectl (apply .*)", (LAUNCHER / "../docs/kubernetes.md").read_text(), re.M)
        self.api.kubectl(*(word.replace("launcher", str(LAUNCHER)) for word in as_in_the_manual.split()))
        self.pod = self.api.get("daemonset/preflight-gate", "-n", "preflight")["spec"]["template"]["spec"]
        self.settings = self.api.get("configmap/preflight-gate", "-n", "preflight")["data"]["gate.toml"]
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        self.api.create(*({"kind": "Node", "metadata": {"name": node}, "status": ready} for node in lab.specs))
        lab.wait_until(lambda: self.api.get("quota/preflight-gate", "-n", "preflight")["status"].get("used"), 120)
        self.tokens, self.envs = {}, {}
        for node in lab.specs:
            self.tokens[node], env = self.api.place_pod(node, "preflight", self.pod)
            self.envs[node] = env | {"XDG_CACHE_HOME": lab.home(node)}  # the pod's /tmp is its own, and ours is not

    def reset(self):
        configure(self.lab, "")
        for node in self.lab.specs:
            self.lab.set_nvml(node, HEALTHY)
            sh(self.lab, node, "rm -rf /var/lib/preflight")
            self.load_driver(None, node)
            self.set_taints(node, ANOTHERS)

    def set_taints(self, node, *taints):
        self.api.kubectl("patch", "node", node, "--type=merge", "-p", json.dumps({"spec": {"taints": taints}}))

    def gate(self, *arguments, node="n1", env=None):
        return gate(self.lab, "kubernetes", *arguments, node=node, env=self.envs[node] | (env or {}))

    def load_driver(self, version, node="n1"):
        load = f"mkdir /sys/module/nvidia; echo {version} >/sys/module/nvidia/version"
        sh(self.lab, node, f"mount -t tmpfs modules /sys/module; {load if version else ''}")

    @contextlib.contextmanager
    def running_pod(self):
        """The DaemonSet's command on n1, with no pause to speak of. Yields it and its log."""
        lab, log = self.lab, self.lab.folder / "pod.log"
        command = [*self.pod["containers"][0]["command"], "--every", "1"]
        words = [*lab.inside("n1"), "sh", "-c", 'echo $$ >pod.pid; exec "$@"', "sh", *command]
        with log.open("w") as output:
            pod = subprocess.Popen(lab.command(*words, env=lab.environments["n1"] | self.envs["n1"]), stdout=output)
        try:
            yield pod, log
        finally:
            if pod.poll() is None:
                lab.sh("kill $(cat pod.pid)")
            pod.wait(timeout=30)

    def taints(self, node="n1"):
        return {each["key"]: each for each in self.api.get("node", node)["spec"].get("taints", [])}

    def conditions(self, node="n1"):
        return {each["type"]: each for each in self.api.get("node", node)["status"]["conditions"]}


@pytest.fixture(scope="module")
def shared_cluster():
    with Lab(2, gpu_node(torch={"cuda": "Socket"}), sshd=False) as lab:
        yield Cluster(lab)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.reset()
    return shared_cluster


def test_every_manifest_passes_a_server_side_dry_run(cluster):
    files = [word for path in MANIFESTS.glob("*.yaml") for word in ("-f", path)]
    done = cluster.api.try_kubectl("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", *files)
    assert done.returncode == 0, done.stderr
    assert "job.batch/train created" in done.stdout and "daemonset.apps/preflight-gate" in done.stdout


def test_amds_manifests_pass_too_and_the_patch_lets_its_device_plugin_onto_tainted_nodes(cluster):
    files = ("-f", MANIFESTS / "amd/gate.yaml", "-f", MANIFESTS / "amd/train-job.yaml")
    cluster.api.kubectl("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", *files)
    labels, pod = {"name": "amdgpu-dp-ds"}, {"containers": [{"name": "plugin", "image": "none"}]}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    plugin = cluster.lab.folder / "plugin.json"
    plugin.write_text(json.dumps({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": labels, "spec": spec}))
    patch = ("--patch-file", MANIFESTS / "amd/device-plugin-patch.yaml")
    patched = json.loads(cluster.api.try_kubectl("patch", "--local", "-f", plugin, *patch, "-o", "json").stdout)
    assert {each["key"] for each in patched["spec"]["template"]["spec"]["tolerations"]} >= {NEW, OURS}


def test_the_taint_and_the_condition_come_and_go(cluster):
    cluster.lab.set_nvml("n1", REMAP_PENDING)
    assert "would have tainted" in cluster.gate("--dry-run")[1]
    assert OURS not in cluster.taints()

    assert cluster.gate()[0] == 1
    assert cluster.taints()[OURS] == {"key": OURS, "value": "gpu.remap", "effect": "NoSchedule"}
    broken = cluster.conditions()["PreflightUnhealthy"]
    assert broken["status"] == "True" and broken["message"].startswith(REMAP_REASON)

    cluster.lab.set_nvml("n2", REMAP_PENDING)
    assert "NOT tainted: max_out lets gates hold only 1 of" in cluster.gate(node="n2")[1]
    assert OURS not in cluster.taints("n2") and cluster.conditions("n2")["PreflightUnhealthy"]["status"] == "True"

    cluster.lab.set_nvml("n1", HEALTHY)
    for _ in range(2):
        assert cluster.gate()[0] == 1
        assert OURS in cluster.taints()
    assert cluster.conditions()["PreflightUnhealthy"]["lastTransitionTime"] == broken["lastTransitionTime"]
    assert cluster.gate()[0] == 0
    assert list(cluster.taints()) == [ANOTHERS["key"]]
    assert {name: each["status"] for name, each in cluster.conditions().items()} == {
        "Ready": "True",
        "PreflightUnhealthy": "False",
    }


# Counts up in a taint, so fast that some changes fall between the gate's reading and its writing.
TAINTING = """
import itertools, os, sys, time
from lightkube import Client
from lightkube.resources.core_v1 import Node
from lightkube.types import PatchType
client = Client()
for number in itertools.count():
    if os.path.exists("enough") or number == 5000:
        sys.exit(print(number))
    value = {"key": "count", "value": str(number), "effect": "NoSchedule"}
    last = [{"op": "test", "path": "/spec/taints/0/value", "value": str(number - 1)}] if number else []
    change = {"op": "replace", "path": "/spec/taints/0", "value": value}
    client.patch(Node, "n1", [*last, change], patch_type=PatchType.JSON)
    time.sleep(0.01)
"""


def test_a_taint_that_another_changes_at_the_same_moment_is_never_set_back(cluster):
    lab, results = cluster.lab, []
    configure(lab, "passes_to_recover = 1")
    (lab.folder / "tainting.py").write_text(TAINTING)
    other = threading.Thread(
        target=lambda: results.append(lab.run("python", "tainting.py", env={"KUBECONFIG": cluster.api.kubeconfig}))
    )
    other.start()
    try:
        lab.wait_until(lambda: "count" in cluster.taints(), seconds=60)
        for nvml in (REMAP_PENDING, HEALTHY) * 2:
            lab.set_nvml("n1", nvml)
            assert "tainted the node" in cluster.gate()[1]
            assert (OURS in cluster.taints()) == (nvml is REMAP_PENDING)
    finally:
        (lab.folder / "enough").touch()
        other.join()
    assert results[0].returncode == 0, results[0].stderr
    assert cluster.taints()["count"]["value"] == str(int(results[0].stdout) - 1)


def test_the_daemonset_admits_a_new_node_only_after_an_all_reduce_on_idle_gpus(cluster):
    lab = cluster.lab
    configure(lab, cluster.settings)
    cluster.set_taints("n1", {"key": NEW, "effect": "NoSchedule"})
    lab.set_nvml("n1", HEALTHY | {"0.Process": "4242 1000000"})
    with cluster.running_pod() as (_, log):
        lab.wait_until(lambda: "no all-reduce: GPU 0 is in use" in log.read_text(), seconds=60)
        assert list(cluster.taints()) == [NEW]
        lab.set_nvml("n1", HEALTHY)
        lab.wait_until(lambda: "no all-reduce: the scheduler may give the node work" in log.read_text(), seconds=120)
        assert f"lifted {NEW}" in log.read_text() and not cluster.taints()


def test_tainted_nodes_get_the_gates_pod_and_with_the_shipped_values_the_gpu_operators(cluster):
    values = yaml.safe_load((MANIFESTS / "helm/gpu-operator.yaml").read_text())
    tolerations = {
        "by-default": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "driver": values["daemonsets"]["tolerations"],
        "discovery": values["node-feature-discovery"]["worker"]["tolerations"],
    }
    for node, key in (("n1", NEW), ("n2", OURS)):
        cluster.set_taints(node, *({"key": each, "effect": "NoSchedule"} for each in (key, "nvidia.com/gpu")))
    cluster.api.kubectl("label", "nodes", "--all", "nvidia.com/gpu.present=true")
    for name, tolerated in tolerations.items():
        pod = {"containers": [{"name": name, "image": name}], "tolerations": tolerated}
        labels = {"app": name}
        spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
        cluster.api.create({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec})
    both, placed = {"n1", "n2"}, cluster.api.nodes_with_pods
    cluster.lab.wait_until(lambda: placed("default") == {"driver": both, "discovery": both}, seconds=60)
    cluster.lab.wait_until(lambda: placed("preflight") == {"preflight-gate": both}, seconds=60)

    critical = json.dumps({"spec": {"priorityClassName": cluster.pod["priorityClassName"]}})
    elsewhere = cluster.api.try_kubectl("run", "no-quota", "--image=none", "--overrides", critical)
    assert "insufficient quota" in elsewhere.stderr


def test_a_driver_that_is_not_loaded_taints_only_after_its_grace(cluster):
    cluster.lab.set_nvml("n1", HEALTHY | NOT_LOADED)
    (cluster.lab.folder / "etc-preflight/two.toml").write_text("[expect]\ngpus = 2\n")
    configure(cluster.lab, 'profile = "two.toml"')
    assert cluster.gate() == (3, "UNKNOWN  gpu.driver no driver is loaded; that fails the node in 30 minutes")
    assert OURS not in cluster.taints()
    configure(cluster.lab, 'profile = "two.toml"\ndriver_grace_minutes = 0.001')  # counted from the run before
    assert cluster.gate()[0] == 1
    assert cluster.taints()[OURS]["value"] == "gpu.driver"


def test_a_loaded_driver_gets_no_grace_and_a_pod_without_its_library_is_told_of_the_runtime(cluster):
    cluster.load_driver("570.1")
    code, said = cluster.gate(env={"LD_LIBRARY_PATH": ""})
    assert (code, f"runtimeClassName: {cluster.pod['runtimeClassName']}" in said) == (3, True), said
    cluster.lab.set_nvml("n1", HEALTHY | MISMATCH)
    assert "tainted the node" in cluster.gate()[1]


def test_the_pod_ends_for_a_new_driver_that_its_old_library_would_not_fit(cluster):
    cluster.load_driver("570.1")
    with cluster.running_pod() as (pod, log):
        cluster.lab.wait_until(lambda: log.read_text().count("PASS") >= 2, seconds=60)
        cluster.load_driver("580.2")
        assert pod.wait(timeout=60) == 3
    assert "a new driver was loaded" in log.read_text()


def test_a_new_node_that_sums_wrongly_stays_out_and_a_passive_run_is_no_recovery(cluster):
    configure(cluster.lab, "passes_to_recover = 1")
    cluster.set_taints("n1", {"key": NEW, "effect": "NoSchedule"})
    wrong = json.dumps({"cuda": "Socket", "fault": "wrong-sum", "local_rank": 1})
    code, said = cluster.gate("--smoke", "nccl", env={"STANDIN_TORCH": wrong})
    assert code == 1 and "smoke.allreduce" in said, said
    assert "was not checked now" in cluster.gate()[1]
    assert set(cluster.taints()) == {NEW, OURS}


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        ("delete node n1", "cannot delete"),
        ("create secret generic mine", "cannot create"),
        (f"taint node n2 {OURS}:NoSchedule", "only the node that it runs on"),
        (f"taint node n1 {ANOTHERS['key']}-", "only its own taints"),
        (f"taint node n1 {OURS}:NoExecute", "may not evict"),
        ("cordon n1", "may not label, annotate or cordon"),
    ],
)
def test_the_service_account_can_do_nothing_else(cluster, command, refusal):
    def refused():
        done = cluster.api.try_kubectl(*command.split(), "--dry-run=server", token=cluster.tokens["n1"])
        return refusal in done.stderr + done.stdout

    cluster.lab.wait_until(refused, seconds=20)  # a new policy takes a moment to apply


def test_an_api_server_that_is_away_or_refuses_is_said_and_is_no_pass(cluster):
    code, said = cluster.gate(env={"KUBERNETES_SERVICE_PORT": 1})
    assert code == 3 and "cannot reach the Kubernetes API server" in said and "\n" not in said
    code, said = cluster.gate("--node", "n9")
    assert code == 3 and 'refused: nodes "n9" not found' in said
