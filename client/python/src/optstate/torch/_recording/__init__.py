"""What a loop records of a script, and how it puts that back.

recorder      one record of all ranks, to and from a Store
script        the objects that are attached or found, each behind a keeper:
  modules, optimizers (with settings and schedules), objects
discovery     finds what a script trains but has not attached
attributes    the generators and changing attributes that a model or loader reaches
passes        one pass over a loader, and its replay
stepping      which optimizers stepped in an iteration
iterators     notices data that is read past the loop
packing       nested state as plain data and named tensors
"""
