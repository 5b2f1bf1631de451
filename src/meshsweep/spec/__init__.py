"""What things are: models, layouts, runs, systems, configs and the run table."""
