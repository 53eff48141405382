"""The recipes, floors and sweeps behind the book."""
