"""Image files, whose labels come from their folders, their names or tables. choice.py decides which."""
