"""`precisions: [best]`: find the fastest engine that is accurate enough.

variants.py   the ways to build a model, and which to try
making.py     the steps that make one variant's graph and engine
search.py     try variants, and keep the fastest
racing.py     time two engines, and say which is to be preferred
best.py       the tasks: look the choice up or search, and then build what was chosen
"""
