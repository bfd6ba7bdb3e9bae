"""A GPU that is not there: real CuPy over a stand-in runtime, and the kernel's source on the CPU."""
