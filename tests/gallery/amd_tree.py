"""What AMD's kernel driver shows: KFD's topology, each GPU's folder in /sys, and the device files."""

import struct
import zlib

KFD = "/sys/devices/virtual/kfd/kfd"
HIDDEN, FORBIDDEN = 0, 0o060  # modes of a device file; see standins/kernel.c
_PARTITIONS = {"DPX": 2, "QPX": 4, "CPX": 8}
_METRICS_BYTES = {6: 1664, 7: 2208, 8: 3360}


def metrics(minor, links="", ticks=1000, slowed=(0, 0, 0, 0, 0)):
    """gpu_metrics 1.6 to 1.8. The driver fills it with ones first. Each link is 1, 0, or - if it isn't wired."""
    table = bytearray(b"\xff" * _METRICS_BYTES[minor])
    struct.pack_into("<HBB", table, 0, len(table), 1, minor)
    struct.pack_into("<6I", table, 32 if minor == 6 else 40, ticks, *slowed)
    if minor > 6:
        struct.pack_into("<8H", table, 264, *(0xFFFF if link == "-" else int(link) for link in links))
    return bytes(table)


def _lines(properties):
    return "\n".join(f"{name} {value}" for name, value in properties.items())


def _node(files, number, gpu_id, properties, memory, peers, mode=None):
    folder = f"{KFD}/topology/nodes/{number}"
    counts = {"mem_banks_count": 1, "caches_count": 0, "io_links_count": len(peers), "p2p_links_count": 0}
    files.write(f"{folder}/properties", _lines(counts | properties), mode)
    files.write(f"{folder}/gpu_id", gpu_id, mode)
    files.write(f"{folder}/name", "ip discovery" if gpu_id else "", mode)
    files.write(f"{folder}/mem_banks/0/properties", _lines({"heap_type": int(bool(gpu_id)), "size_in_bytes": memory}))
    for link, peer in enumerate(peers):
        ends = {"type": 2, "node_from": number, "node_to": peer, "weight": 20, "flags": 1}
        files.write(f"{folder}/io_links/{link}/properties", _lines(ends))


def fill(files, machine, node, pids):
    if machine.driver.module == "none":
        return
    job, number = machine.job, 1
    files.write("/sys/module/amdgpu/version", machine.driver.version)
    if machine.driver.peermem:
        files.write("/sys/kernel/mm/memory_peers/amdkfd/version", "1.0")
    if job.kfd:
        files.write("/dev/kfd", "", 0o666 if job.render_group else FORBIDDEN)
    files.link("/sys/class/kfd/kfd", KFD)
    files.write(f"{KFD}/proc/.keep", "")
    files.write(f"{KFD}/topology/generation_id", 1)
    files.write(f"{KFD}/topology/system_properties", "platform_oem 1\nplatform_id 1\nplatform_rev 2")
    driven = {key: gpu for key, gpu in machine.gpus.items() if gpu.on_the_bus and gpu.driver == "amdgpu"}
    for place, (key, gpu) in enumerate(driven.items()):
        unique_id = zlib.crc32(f"{node}{gpu.bus_id}".encode()) * 0x9E3779B1
        folder, given = _health(files, gpu, unique_id), key in machine.jobs_gpus
        partitions = _PARTITIONS.get(gpu.sysfs.get("current_compute_partition"), 1)
        for partition in range(partitions):
            minor, gpu_id = 128 + 8 * place + partition, 1000 + number
            device = f"/sys/devices/platform/amdgpu_xcp_{minor}" if partition else folder
            for name in (f"card{minor - 128}", f"renderD{minor}"):
                files.of_class("drm", name, device)
            if given or not job.in_container:
                files.write(f"/dev/dri/renderD{minor}", "", gpu.render_mode if given else HIDDEN)
            if not gpu.in_kfd:
                continue
            properties = _properties(gpu, partition) | {"drm_render_minor": minor, "unique_id": unique_id}
            # Runtimes that need root set up a device cgroup too.
            mode = HIDDEN if not given and job.within in ("cgroup", "pod") and not job.root else None
            _node(files, number, gpu_id, properties, (gpu.memory_mib << 20) // partitions, [0], mode)
            for name, pid in pids.items():
                files.write(f"{KFD}/proc/{pid}/vram_{gpu_id}", 0 if partition else gpu.processes.get(name, 0) << 20)
            number += 1
    cpu = {"cpu_cores_count": 1, "simd_count": 0, "cpu_core_id_base": 0, "drm_render_minor": 0}
    _node(files, 0, 0, cpu, machine.memory_gib << 30, range(1, number))


def _properties(gpu, partition):
    domain, bus, slot, function = (int(part, 16) for part in gpu.bus_id.replace(".", ":").split(":"))
    return {
        "cpu_cores_count": 0,
        "simd_count": 152,
        "simd_id_base": 1 << 31,
        "max_waves_per_simd": 8,
        "lds_size_in_kb": 64,
        "wave_front_size": 64,
        "array_count": 4,
        "simd_arrays_per_engine": 1,
        "cu_per_simd_array": 10,
        "simd_per_cu": 4,
        "max_slots_scratch_cu": 32,
        "num_sdma_engines": 2,
        "num_sdma_queues_per_engine": 8,
        "num_cp_queues": 24,
        "max_engine_clk_fcompute": 2100,
        "fw_version": 149,
        "capability": 746037888,
        "num_xcc": 1,
        "vendor_id": 0x1002,
        "gfx_target_version": gpu.gfx,
        "device_id": int(gpu.pci_id.partition(":")[2], 16),
        "location_id": bus << 8 | slot << 3 | function | partition,
        "domain": domain,
        "hive_id": gpu.hive,
    }


def _health(files, gpu, unique_id):
    folder = "/".join(["/sys/devices", *gpu.path])
    used = gpu.used_mib + sum(gpu.processes.values())
    usual = {
        "mem_info_vram_total": gpu.memory_mib << 20,
        "mem_info_vram_used": used << 20,
        "unique_id": f"{unique_id:016x}",
        "config": (b"\x02\x10" if gpu.answers else b"\xff\xff").ljust(64, b"\0" if gpu.answers else b"\xff"),
        "gpu_metrics": metrics(7, gpu.xgmi) if gpu.xgmi else "!",
    }
    for name, content in (usual | gpu.sysfs).items():
        if content != "!":
            files.write(f"{folder}/{name}", content if content != "" else b"")
    for depth in (1, 2) if len(gpu.path) > 4 else ():  # the two sides of the switch within the GPU
        bridge = "/".join(["/sys/devices", *gpu.path[:-depth]])
        files.write(f"{bridge}/vendor", "0x1002")
        files.write(f"{bridge}/current_link_width", gpu.slot_width if depth == 2 else 16)
    return folder
