"""The AWS side: the stack, S3, launching and supervising instances, and the rehearsal on moto."""
