"""Putting back the Python objects that the checked code can reach, with no code for any one trainer.

`reach` walks from the code's names, guided by `kinds`. `contents` keeps what each object holds, one level deep, and
`saved` writes all of that back, with `large_arrays` and `queues`. The contents of tensors are the backends' business,
since they see each write.
"""
