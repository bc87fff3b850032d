"""Imports that every contestant's process would otherwise spend seconds on."""

# A PyTorch optimizer's constructor imports this.
import torch._dynamo  # noqa: F401

import bench.contestants.python
import bench.contestants.rpc  # noqa: F401
