"""The steps of the Beam graph. Each is a plain function of the job and one element."""
