"""Running a model on a CUDA GPU."""
