"""Launches on copies: to find the bugs in a kernel, and its best work-group size.

A `sandbox` has copies of a launch's tensors between guards, and runs the kernel on them with the
driver's objects of a `workshop`. A `trial` is a command that gets one. It is either a `tuning`,
or a `checked` launch, which makes an `inspection`.
"""
