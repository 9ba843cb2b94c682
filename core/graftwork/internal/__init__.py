"""What core shares with our own packages, which are all of one release. None of it is promised."""
