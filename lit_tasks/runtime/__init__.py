"""What every workload needs in order to run, save and resume."""
