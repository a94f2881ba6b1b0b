"""The CUDA back end, which compiles its kernels at first use."""
