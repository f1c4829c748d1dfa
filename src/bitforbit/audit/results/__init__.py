"""An audit's report: its verdicts, provenance, saved folder and HTML page."""
