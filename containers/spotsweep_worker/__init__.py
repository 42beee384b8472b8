"""What runs in AWS: the worker, with its image and boot script, and the function that supervises its instances."""
