"""What the platforms for GPUs and other accelerators share. It offers no provider itself."""

NOT_YET_RUN = "not yet run on hardware"
"""Ends the summary of a provider that was written from its vendor's source alone."""
