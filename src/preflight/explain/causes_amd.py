"""AMD's words and commands for those causes whose advice names NVIDIA's. The blame stays that of the table."""

# By key: the summary, where it differs, and the fix.
WORDS: dict[str, tuple[str | None, str]] = {
    "invalid-device": (None,
        "match --nproc-per-node to the GPUs that the job sees, and index them by local rank; HIP_VISIBLE_DEVICES and "
        "CUDA_VISIBLE_DEVICES count among those that ROCR_VISIBLE_DEVICES leaves, so set only one (Slurm: "
        "Flags=amd_gpu_env in gres.conf)"),
    "gpu-busy": (None,
        "wait for it, end it, or choose other GPUs with HIP_VISIBLE_DEVICES; amd-smi process lists who is there"),
    "driver": ("the amdgpu driver is not loaded, or does not answer",
        "install or load AMD's driver (modprobe amdgpu); the kernel log says why it failed"),
    "driver/hidden": ("the job cannot see the amdgpu driver",
        "give the job its GPUs: docker run --device /dev/kfd --device /dev/dri, srun --gpus-per-node, "
        "or an amd.com/gpu limit"),
    "driver/too-old": ("the job was built for a newer ROCm than the driver supports",
        "install a torch built for the ROCm that amd-smi version shows, or have the driver upgraded"),
    "driver/no-kernel": (None,
        "install a ROCm build of torch for the architecture that rocminfo shows, and unset HSA_OVERRIDE_GFX_VERSION"),
    "driver/no-reason": ("HIP did not start, and gave no reason",
        "run rocminfo where the job runs: if it works, check ROCR_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES"),
    "gpu-ecc": (None,
        "drain and reboot the node; replace the GPU if amd-smi metric --ecc or amd-smi bad-pages then shows more"),
    "nvlink": ("an XGMI link failed", "drain the node, read amd-smi xgmi, and reboot it"),
    "acs": (None,
        "boot with iommu=pt, and turn ACS off in the BIOS, or for each PCIe switch port: "
        "setpci -s BRIDGE ECAP_ACS+0x6.w=0000"),
    "rdma-memory": (None,
        "set ulimit -l unlimited for the job (Docker: --ulimit memlock=-1; systemd and slurmd: LimitMEMLOCK=infinity); "
        "if it is already, check that amdgpu was built with peer memory, or set NCCL_DMABUF_ENABLE=1"),
    "efa": ("the libfabric plugin failed",
        "check fi_info, and that the OFI plugin (librccl-net.so) was built for this RCCL and libfabric"),
    "version-mismatch": (None, "use one image or environment on every node, with no other librccl on LD_LIBRARY_PATH"),
    "stalled-rank/device": (None,
        "look for amdgpu's errors in its node's dmesg, and run preflight check there once the job has ended"),
    "application/kernel": (None, "rerun with AMD_SERIALIZE_KERNEL=3 to get the true line"),
}  # fmt: skip
