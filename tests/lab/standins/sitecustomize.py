"""Faults planted inside the job's torch, by a node that has this folder on its PYTHONPATH.

STANDIN_TORCH is a JSON object:
  fault         crash, wrong-sum, hang, hang-before-arriving, freeze-node, slow-work, bad-work or bad-all-to-all;
                on a GPU also no-cuda or gpu-fault. There a hang is as NCCL's: the call returns, and its kernel runs on
  local_rank    only this rank has the fault
  in_company    only in a group that reaches beyond the node's own ranks (the number given)
  cured_by      not when this NAME=VALUE is set
  import_seconds, cpu_build
  signal        [name, victim]: the "import" signals itself; a rank signals the fork "server" or its round's "store"
  once          a file that keeps that signal, or a GPU's hang, from coming a second time
  oom           a cgroup's memory.events, in which a kill is counted before that signal
  cuda          make "cuda" mean the CPU and "nccl" mean Gloo, and log as NCCL does that this network is used
  rocm          with that, be a ROCm build
  cuda_order    NVML's index of each of CUDA's devices
  defect        of the hardware, for a burn-in: a name in `plant_defect`
  memory        the bytes that a pretended GPU has
  watch         a file that is told of every call into torch made by the process that imported it
"""

import ctypes
import importlib.util
import json
import os
import random
import signal
import sys
import time
import types

PLAN = json.loads(os.environ.get("STANDIN_TORCH", "{}"))


def faulty(fault):
    name, _, value = PLAN.get("cured_by", "=").partition("=")
    return (
        PLAN.get("fault") == fault
        and str(PLAN.get("local_rank", os.environ.get("LOCAL_RANK"))) == os.environ.get("LOCAL_RANK")
        and int(os.environ.get("WORLD_SIZE", 1)) > PLAN.get("in_company", 0)
        and os.environ.get(name) != value
    )


def send_signal(victim, pid):
    name, wanted = PLAN.get("signal", (None, None))
    if victim == wanted and not os.path.exists(PLAN.get("once", "")):
        for key in {"once", "oom"} & set(PLAN):
            with open(PLAN[key], "w") as file:
                file.write("oom_kill 1\n")
        os.kill(pid(), signal.Signals[name])


def nccl_says(level, text):
    """Through C's stdout, and with no flush, as NCCL does."""
    if PLAN.get("cuda"):
        ctypes.CDLL(None).printf(b"%s\n", f"node:1:1 [0] NCCL {level} {text}".encode())


def eldest_sibling():
    with open(f"/proc/{os.getppid()}/task/{os.getppid()}/children") as siblings:
        return int(siblings.read().split()[0])


def plant(torch):
    if PLAN.get("cuda"):
        pretend_cuda(torch)
    if "defect" in PLAN:
        plant_defect(torch, PLAN["defect"])
        return
    dist = torch.distributed
    all_reduce, all_to_all, mm = dist.all_reduce, dist.all_to_all_single, torch.mm

    def faulty_all_reduce(data, **options):
        if faulty("crash"):
            nccl_says("WARN", "a planted fault")
            os.kill(os.getpid(), signal.SIGSEGV)
        on_a_gpu = data.is_cuda or PLAN.get("cuda")
        if faulty("hang") and not on_a_gpu:
            time.sleep(600)
        if faulty("freeze-node"):
            with open(f"/proc/{os.getppid()}/stat") as fork_server:
                os.kill(int(fork_server.read().split()[3]), signal.SIGSTOP)
            time.sleep(600)
        all_reduce(data, **options)
        if faulty("hang") and on_a_gpu and not os.path.exists(PLAN.get("once", "")):
            open(PLAN.get("once", os.devnull), "w").close()
            nccl_says("WARN", "a planted hang")
            torch.cuda._sleep(200 * 10**9)  # cycles: over a minute at any clock
        if faulty("wrong-sum"):
            data[-1] += 1

    def faulty_all_to_all(received, sent):
        all_to_all(received, sent)
        received += faulty("bad-all-to-all")

    def faulty_mm(left, right):
        send_signal("server", os.getppid)
        send_signal("store", eldest_sibling)
        time.sleep(600 * faulty("hang-before-arriving") + 0.15 * faulty("slow-work"))
        return mm(left, right) + 1 if faulty("bad-work") else mm(left, right)

    dist.all_reduce, dist.all_to_all_single, torch.mm = faulty_all_reduce, faulty_all_to_all, faulty_mm
    if PLAN.get("cpu_build"):
        torch.version.cuda = None
    if PLAN.get("watch"):
        watch(torch)


def plant_defect(torch, name):
    """As lightly as can be, since the products are timed."""
    mm, copy, all_reduce, chance = torch.mm, torch.Tensor.copy_, torch.distributed.all_reduce, random.SystemRandom()
    first = {}

    def is_here():
        return "local_rank" not in PLAN or str(PLAN["local_rank"]) == os.environ["LOCAL_RANK"]

    def age():
        """Since the load began: only a burn-in multiplies float64."""
        return time.monotonic() - first[torch.float64] if torch.float64 in first else 0

    def defective_mm(left, right):
        started, product = time.perf_counter(), mm(left, right)
        first.setdefault(product.dtype, time.monotonic())
        if not is_here():
            return product
        if name in ("slow", "slowing"):
            longer = 0.2 if name == "slow" else min(0.5, 0.05 * age())
            until = started + (time.perf_counter() - started) * (1 + longer)
            while time.perf_counter() < until:
                pass
            return product
        bits = product.view(-1).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[product.element_size()])
        if name == "stuck-bit" and product.dtype == torch.float32:
            bits[5::64] &= ~1  # in one lane of 64
        elif name == "rare-flip" and age() and chance.random() < 1 / 50:
            bits[chance.randrange(len(bits))] ^= 1 << chance.randrange(8 * bits.element_size() - 1)
        elif name == "swap":
            bits[[3, 4]] = bits[[4, 3]]
        elif name == "crash" and age() > 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        elif name == "hang" and age() > 1:
            time.sleep(600)
        return product

    def defective_copy(target, source, **options):
        copy(target, source, **options)
        if is_here() and first.setdefault("block", target) is target:
            target[1234] |= 1 << 17
        return target

    def defective_all_reduce(data, **options):
        if name == "lost-collective" and age() > 1 and int(os.environ["WORLD_SIZE"]) > PLAN.get("in_company", 0):
            raise RuntimeError("a planted failure of the network")
        all_reduce(data, **options)
        if name == "wrong-sum" and age() and len(data) > 1:
            data[-1] += 1

    torch.mm, torch.distributed.all_reduce = defective_mm, defective_all_reduce
    if name == "bad-word":
        torch.Tensor.copy_ = defective_copy


def pretend_cuda(torch):
    """Devices of type "cuda", whose tensors are on the CPU."""
    dist, cuda, init = torch.distributed, torch.cuda, torch.distributed.init_process_group
    queued, products, taken = [], [], []
    real_mm, to, zeros, generator = torch.mm, torch.Tensor.to, torch.zeros, torch.Generator
    memory = PLAN.get("memory", 48 << 20)

    class Device:
        def __init__(self, type, index=None):
            self.type, self.index = type, index

    def on_the_cpu(make):
        return lambda *shape, device=None, **options: make(*shape, **options)

    def properties(index):
        order = PLAN.get("cuda_order", range(64))
        if index >= len(order):
            raise AssertionError("Invalid device id")
        uuid, name = f"{order[index]:08x}-aaaa-bbbb-cccc-dddddddddddd", "NVIDIA H100 80GB HBM3"
        return types.SimpleNamespace(uuid=uuid, name=name, total_memory=memory, multi_processor_count=132, major=9)

    def counted_zeros(*shape, **options):
        taken.append((made := zeros(*shape, **options)).nbytes)
        return made

    def set_device(index):
        if faulty("no-cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        if faulty("gpu-fault"):
            raise RuntimeError("CUDA error: unspecified launch failure")
        time.sleep(PLAN.get("fault") == "gpu-fault")  # a card that fails does so before the others have started

    def mm(left, right):
        """A CPU takes seconds over the largest product, so that is right only if its rows and columns repeat."""
        if len(left) < 4096:
            wide = torch.promote_types(left.dtype, torch.float32)
            return real_mm(left.to(wide), right.to(wide)).to(left.dtype)
        if not products:
            row, column = torch.arange(len(left)) % 61, torch.arange(len(left)) % 67
            products.append(real_mm(left[:61], right[:, :67])[row][:, column].contiguous())
        time.sleep(0.02)
        return products[0]

    def init_gloo(backend, **options):
        nccl_says("INFO", f"Using network {PLAN['cuda']}")
        torch.device = real_device
        init("gloo", **options)

    real_device, torch.device, torch.mm, torch.version.cuda = torch.device, Device, mm, "12.4"
    if PLAN.get("rocm"):
        torch.version.cuda, torch.version.hip = None, "6.4.43482"
    torch.arange, torch.ones, torch.full = map(on_the_cpu, (torch.arange, torch.ones, torch.full))
    torch.zeros, torch.randn = map(on_the_cpu, (counted_zeros, torch.randn))
    torch.Tensor.to = lambda tensor, where: tensor if isinstance(where, Device) else to(tensor, where)
    # A class, since modules that torch imports later have it in their annotations.
    torch.Generator = type("Generator", (), {"__new__": lambda _, device=None: generator()})
    torch.Tensor.pin_memory = torch.Tensor.clone
    dist.init_process_group, dist.is_nccl_available = init_gloo, lambda: True
    cuda.get_device_properties, cuda.set_device, cuda.empty_cache = properties, set_device, lambda: None
    cuda._sleep, cuda.synchronize = queued.append, lambda device: time.sleep(sum(queued) / 2e9)
    cuda.mem_get_info = lambda device: (memory - sum(taken), memory)


def watch(torch):
    importer, folder = os.getpid(), os.path.dirname(torch.__file__)

    def note(line):
        with open(PLAN["watch"], "a") as log:
            print(line, file=log)

    def on_call(frame, event, function):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            note(f"call {frame.f_globals['__name__']}.{frame.f_code.co_name}")
        elif event == "c_call" and "torch" in f"{function.__module__} {type(function.__self__).__module__}":
            note(f"call {function.__name__}")

    def before_fork():
        if os.getpid() == importer:
            note(f"threads {len(os.listdir('/proc/self/task'))}")
            note(f"shipped {[path for path in sys.path if path.endswith('libraries')]}")

    os.register_at_fork(before=before_fork, after_in_child=lambda: sys.setprofile(None))
    sys.setprofile(on_call)


class Finder:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec("torch")
        load = spec.loader.exec_module

        def load_and_plant(module):
            send_signal("import", os.getpid)
            ctypes.PyDLL(None).sleep(PLAN.get("import_seconds", 0))  # holding the GIL, as loading a library does
            load(module)
            plant(module)

        spec.loader.exec_module = load_and_plant
        return spec


sys.meta_path.insert(0, Finder())
