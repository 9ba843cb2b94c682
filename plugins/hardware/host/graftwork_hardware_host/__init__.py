"""What our plugins need to know of the machine that they run on. It has no provider."""
