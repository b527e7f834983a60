"""Selection of the number of classes."""
