"""What all commands share: options, the pipe, finding inputs, saving outputs and tracking the run."""
