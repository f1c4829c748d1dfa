"""The code that runs in a child process. It calls, copies and hashes, and judges nothing."""
