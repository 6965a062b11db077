"""Reading image files, and finding duplicates among them."""
