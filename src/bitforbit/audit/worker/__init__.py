"""The code that runs in a worker process. It calls, copies and hashes, and gives no verdicts."""
