"""What happens before training: writing a first sweep file, gathering files, and dry runs of the models."""
