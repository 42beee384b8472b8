"""The AWS side: the stack, S3, launching and supervising machines, and the rehearsal on moto."""
