"""The notebook runner, the book builder and the checks behind run.py."""
