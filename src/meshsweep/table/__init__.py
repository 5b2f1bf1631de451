"""Reading the run tables that users hand in, as files or as DataFrames."""
