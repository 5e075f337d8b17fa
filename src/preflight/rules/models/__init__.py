"""How NCCL, CUDA and Gloo choose, and what a pattern of failures says about its cause."""
