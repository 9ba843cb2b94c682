"""What passes between the front end and the step loop, and the links that carry it."""
