"""Launches on copies: to find the bugs in a kernel, and its best work-group size.

A `sandbox` has copies of a launch's tensors between guards, and runs the kernel on them with the
driver's objects of a `workshop`. A `trial` is the command that gets one, on a thread. The
`inspection` and the `tuning` are what it does there.
"""
