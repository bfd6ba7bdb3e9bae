"""An emulated GPU: real CuPy over a stand-in runtime, and the kernel's source on the CPU."""
