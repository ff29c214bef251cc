"""Turn a submission and the modules that it imports into the one file that a KernelBot server takes."""
