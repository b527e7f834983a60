"""File formats: particle tables, image stacks, maps and run directories."""
