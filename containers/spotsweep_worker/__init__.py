"""What runs on an instance, and the image and boot script that put it there."""
