"""Labels files: opening one, finding its header and its images, and understanding its columns."""
