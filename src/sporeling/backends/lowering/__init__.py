"""What the CPU and OpenCL back ends share: which nodes make one kernel, and where their tensors lie."""
