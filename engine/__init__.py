"""Models, kernels and sampling, and the step loop and admission that both roles use."""
