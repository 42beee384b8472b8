"""The commands. Their parameters are the command line's."""
