"""How NCCL, CUDA, HIP, Gloo and Open MPI choose."""
