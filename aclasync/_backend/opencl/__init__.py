"""The OpenCL back end, and the only importer of pyopencl."""
