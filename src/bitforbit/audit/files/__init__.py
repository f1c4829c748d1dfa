"""Audits of problems and solutions that are given as files."""
