"""One recorder for each golden file. Its `record` returns the file's tensors, or those and its metadata.

They run in a process of their own, because the upstream code needs transformers 4 and omnirt needs transformers 5.
omnirt cannot be imported there, so no expected value can come from the code under test.
"""
