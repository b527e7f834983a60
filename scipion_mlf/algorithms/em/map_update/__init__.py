"""Map updates of the M-step."""
