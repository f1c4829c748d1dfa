"""The census: counts of calls, copies and synchronisations in a running program."""
