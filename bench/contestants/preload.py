"""Imports that every contestant's process would otherwise spend seconds on."""

import gc

# A PyTorch optimizer's constructor imports this.
import torch._dynamo  # noqa: F401

import bench.contestants.python
import bench.contestants.rpc
import bench.contestants.runs  # noqa: F401

# Or a full collection would walk all of these modules, and add 0.2 s to one contestant's step or another's.
gc.freeze()
