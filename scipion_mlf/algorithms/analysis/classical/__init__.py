"""Classical methods: alignment by correlation, MSA, clustering and self-organising maps."""
