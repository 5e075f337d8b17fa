"""What only ROCm and the amdgpu driver say. HIP's errors that are CUDA's under another name are with those."""

from preflight.explain.patterns import UNEXPLAINED, Signature, Weight

SIGNATURES = [
    Signature("invalid-device", Weight.SPECIFIC, r"HIP_VISIBLE_DEVICES contains more devices than", own_fault=True),
    Signature("invalid-device", Weight.CRASH, r"no ROCm-capable device is detected", r"hipErrorNoDevice",
        own_fault=True, likely=True, unless="warn(?! Cuda| HIP)"),
    Signature("gpu-oom", Weight.SPECIFIC, r"HIP error: out of memory", r"HIP failure:? .{0,2}out of memory",
        own_fault=True),
    Signature("driver", Weight.SPECIFIC, r"ROCk module is NOT loaded", own_fault=True, likely=True),
    Signature("driver", Weight.SPECIFIC, r"Unable to open /dev/kfd read-write: Permission denied",
        variant="render-group", own_fault=True),
    Signature("driver", Weight.SPECIFIC,
        r"Unable to open /dev/kfd read-write: (?:No such file|Operation not permitted)",
        variant="hidden", own_fault=True),
    Signature("driver", Weight.SPECIFIC, r"hipErrorNoBinaryForGpu", r"HSA_STATUS_ERROR_INVALID_ISA",
        r"rocBLAS error: Cannot read.{0,200}TensileLibrary", variant="no-kernel", own_fault=True),
    Signature("gpu-lost", Weight.HARDWARE,
        r"device lost from bus", r"GPU reset\(\d{1,6}\) failed", r"Fatal error during GPU init", own_fault=True),
    Signature("gpu-ecc", Weight.HARDWARE,
        r"(?<!\d)[1-9]\d{0,9} (?:new )?uncorrectable hardware errors", r"ERREVENT_ATHUB_INTERRUPT",
        r"RAS poison consumption", own_fault=True, unless="xgmi_wafl"),
    Signature("nvlink", Weight.HARDWARE,
        r"(?<!\d)[1-9]\d{0,9} (?:new )?uncorrectable hardware errors.{0,30}xgmi_wafl", own_fault=True),
    # A kernel that never ends does this too, so it blames no node.
    Signature("stalled-rank", Weight.CRASH, r"HW Exception by GPU node.{0,80}GPU Hang",
        variant="device", own_fault=True, likely=True),
    Signature("stalled-rank", Weight.HINT, r"amdgpu.{0,60}ring \S{1,30} timeout", r"queue preemption time out",
        variant="device", own_fault=True, explains=UNEXPLAINED, unless="soft recovered"),
    Signature("application", Weight.SPECIFIC,
        r"Memory access fault by GPU node", r"HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
        variant="kernel", own_fault=True, likely=True),
]  # fmt: skip
