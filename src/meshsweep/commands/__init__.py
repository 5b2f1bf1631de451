"""The work of the commands, which the command line and `meshsweep.api` share."""
