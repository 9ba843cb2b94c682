"""Scripts that build, install and check this repository. None of them is shipped."""
