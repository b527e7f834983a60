"""Arrays in, arrays out: nothing here imports Scipion or opens a file."""
