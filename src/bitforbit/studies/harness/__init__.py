"""What all studies share: the timing loop, isolated jobs, the base class and the report."""
