"""The files of a run, and the config that it is trained with."""
