"""What the tables look like, and the migrations that make them."""
