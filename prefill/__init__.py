"""The prefill role: computes prompts and lends their pages to a decode worker."""
