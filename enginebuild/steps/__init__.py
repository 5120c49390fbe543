"""What runs in workers: one module a kind of step. See core/job.py for what a step is."""
