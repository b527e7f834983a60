"""One module per job, each with `run(*inputs, options, output_directory)`."""
