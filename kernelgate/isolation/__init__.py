"""Other processes and other trees."""
